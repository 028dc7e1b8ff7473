from tests.snippets import run_page


def test_the_examples_run():
    assert run_page("durability.md")["report"].damage
