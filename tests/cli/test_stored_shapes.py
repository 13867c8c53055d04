def test_one_command_shows_what_an_earlier_one_learned(cli, policy, tmp_path):
    def shown(*options):
        return cli("tools", str(policy), "--query", "rows", "--limit", "1", *options)

    assert "amount: int" not in shown().stdout
    assert not (tmp_path / "store.db").exists()

    cli("run", "-", "--policy", str(policy), input="mcp.shop.rows(1)")
    later = cli("run", "-", "--policy", str(policy), input="print(describe_tool('rows'))")
    assert "amount: int" in later.stdout
    assert "amount: int" in shown().stdout
    assert "amount: int" not in shown("--tenant", "acme").stdout

    unreadable = shown("--store", f"sqlite:///{policy}")
    assert "mcp.shop.rows(" in unreadable.stdout
    assert "learned shapes are not shown" in unreadable.stderr
