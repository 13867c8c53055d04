"""A fresh store on each database, and ways to take one away.

Import the fixtures into a conftest.py. PostgreSQL comes from `.ci/postgres pytest -m postgres`.
"""

import os
import sqlite3
import subprocess
import uuid
from contextlib import closing, contextmanager

import pytest
from sqlalchemy import make_url


def _setting(name):
    if name not in os.environ:
        pytest.fail(f"{name} is not set: run the tests as `.ci/postgres pytest ...`", pytrace=False)
    return os.environ[name]


@contextmanager
def connect(url):
    """A driver's own connection to a store, in autocommit."""
    if url.startswith("sqlite"):
        connection = sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)
    else:
        import psycopg

        connection = psycopg.connect(url, autocommit=True)
    with closing(connection):
        yield connection


def sql(url, statement):
    """Run one statement behind the store's back, and give its rows."""
    with connect(url) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else []


@contextmanager
def fresh_postgres():
    """The URL of an empty schema, which is much quicker to make than a database."""
    server, schema = _setting("TOOLCELL_TEST_POSTGRES"), f"test_{uuid.uuid4().hex}"
    sql(server, f"CREATE SCHEMA {schema}")
    url = make_url(server).update_query_dict({"options": f"-csearch_path={schema}"})
    try:
        yield url.render_as_string(hide_password=False)
    finally:
        sql(server, f"DROP SCHEMA {schema} CASCADE")


@pytest.fixture
def postgres_url():
    """For tests that are marked `postgres`."""
    with fresh_postgres() as url:
        yield url


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def store_url(request, tmp_path):
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path / 'store.db'}"
    else:
        with fresh_postgres() as url:
            yield url


@contextmanager
def outage(url):
    """Nothing can be written inside the block.

    PostgreSQL crashes and then restarts, for all its users, so do not run such tests in parallel.
    SQLite is locked by another connection, so reads go on.
    """
    if url.startswith("sqlite"):
        with connect(url) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield
        return
    control = _setting("TOOLCELL_TEST_POSTGRES_CTL")
    subprocess.run([control, "stop"], check=True)
    try:
        yield
    finally:
        subprocess.run([control, "start"], check=True)
