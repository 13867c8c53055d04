"""The retail tools that change nothing. A docstring is the description that the model reads."""

from typing import Annotated

from msgspec import Meta

from bench.tau2.arithmetic import evaluate
from bench.tau2.data import Row
from bench.tau2.database import Database, Rejected

OrderId = Annotated[str, Meta(description="With its leading #, as in '#W1234567'.")]


def find_user_id_by_email(db: Database, email: str) -> str:
    """The id of the user with this email address."""
    for user in db.all("users"):
        if user["email"].lower() == email.lower():
            return str(user["user_id"])
    raise Rejected("User not found")


def find_user_id_by_name_zip(db: Database, first_name: str, last_name: str, zip: str) -> str:
    """The id of the user with this name and zip code. For a user who has no working email."""
    wanted = first_name.lower(), last_name.lower(), zip
    for user in db.all("users"):
        name = user["name"]
        if (
            name["first_name"].lower(),
            name["last_name"].lower(),
            user["address"]["zip"],
        ) == wanted:
            return str(user["user_id"])
    raise Rejected("User not found")


def get_user_details(db: Database, user_id: str) -> Row:
    """A user's name, address, email, payment_methods (by id) and orders (a list of ids)."""
    return db.get("users", user_id, "User not found")


def get_order_details(db: Database, order_id: OrderId) -> Row:
    """An order's status, address, items, fulfillments and payment_history. Ids start with #."""
    return db.get("orders", order_id, "Order not found")


def get_product_details(db: Database, product_id: str) -> Row:
    """A product's name and its variants (by item id), each with options, available and price."""
    return db.get("products", product_id, "Product not found")


def get_item_details(db: Database, item_id: str) -> Row:
    """One variant of a product: its options, available and price."""
    for product in db.all("products"):
        if item_id in product["variants"]:
            return dict(product["variants"][item_id])
    raise Rejected("Item not found")


def list_all_product_types(db: Database) -> Row:
    """Each product's name, mapped to its product id."""
    ids = {product["name"]: product["product_id"] for product in db.all("products")}
    return dict(sorted(ids.items()))


def calculate(db: Database, expression: str) -> str:
    """The value of an expression made of numbers and + - * / ( ), to two decimal places."""
    return str(round(evaluate(expression), 2))


def transfer_to_human_agents(db: Database, summary: str) -> str:
    """Hand the user to a person, if they ask for one or the rules leave no way to help them."""
    return "Transfer successful"


TOOLS = (
    find_user_id_by_email,
    find_user_id_by_name_zip,
    get_user_details,
    get_order_details,
    get_product_details,
    get_item_details,
    list_all_product_types,
    calculate,
    transfer_to_human_agents,
)
