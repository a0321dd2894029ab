def test_the_demo_learns(auto_uses_kernels, import_example, capsys):
    assert import_example("demo").main() > 0.85
    assert "Before training" in capsys.readouterr().out
