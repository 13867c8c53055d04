from toolcell.catalog import Catalog
from toolcell.cli.local import list_tools, with_stored_shapes
from toolcell.policy import load_policy


def test_one_command_shows_what_an_earlier_one_learned(cli, policy, tmp_path, capsys):
    loaded, store = load_policy(policy), tmp_path / "store.db"
    plain = Catalog(loaded, list_tools(loaded))
    assert with_stored_shapes(plain, f"sqlite:///{store}", None) is plain
    assert not store.exists()

    cli("run", "-", "--policy", str(policy), input="mcp.shop.rows(1)")
    later = cli("run", "-", "--policy", str(policy), input="print(describe_tool('rows'))")
    assert "amount: int" in later.stdout
    assert "amount: int" in with_stored_shapes(plain, f"sqlite:///{store}", None).describe("rows")
    assert with_stored_shapes(plain, f"sqlite:///{store}", "acme") is plain

    assert with_stored_shapes(plain, f"sqlite:///{policy}", None) is plain
    assert "learned shapes are not shown" in capsys.readouterr().err
