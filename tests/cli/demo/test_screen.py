import io

from rich.console import Console

from specfleet_cli.demo.screen import Screen


def test_a_pipe_gets_the_status_line_only_now_and_then_and_text_stays_text():
    output = io.StringIO()
    screen = Screen(Console(file=output))
    with screen.watching():
        screen.status_line("K 1")
        screen.decision("RaiseK", "[bold]K 1 -> 4")
    screen.status_line("K 4", keep=True)
    assert [line.split(maxsplit=1)[1] for line in output.getvalue().splitlines()] == ["RaiseK  [bold]K 1 -> 4", "K 4"]


def test_a_streamed_answer_keeps_its_indents_and_wraps_between_words():
    output = io.StringIO()
    screen = Screen(Console(file=output, force_terminal=True, width=27))
    screen.answer(iter(["", "if n:\n  ", "  go()\nthe sq", "uare root of the num", "ber"]))
    lines = [line.removeprefix(" " * 7) for line in output.getvalue().splitlines()]
    assert lines == ["", "if n:", "    go()", "the square root of", "the number"]
