import random
import shlex

import pytest

from sshlaunch.files import shell
from sshlaunch.spec.given import Given
from sshlaunch.spec.options.shellwords import split_words


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a 'b c' d\\ e # f", ["a", "b c", "d e"]),
        ("a >log 2>&1 && b \\\n c", ["a", "log", "b", "c"]),
        ("cat <<'END'\nit's no code\nEND\nb", ["cat", "b"]),
        ("echo $((1<<3))\nb", ["echo", "b"]),
    ],
)
def test_words_leave_out_comments_operators_and_documents(text, words):
    found = [shell.unquote(token) for kind, token in shell.tokens(text) if kind == shell.WORD]
    assert [word for word in found if not word.startswith(("$", "1"))] == words


def test_any_quoted_words_come_back():
    rng = random.Random(0)
    for _ in range(300):
        words = ["".join(rng.choices("a '\"\\\n#<;$`", k=rng.randrange(6))) for _ in range(3)]
        found = list(shell.tokens(shlex.join(words)))
        assert [(kind, shell.unquote(token)) for kind, token in found] == [
            (shell.WORD, word) for word in words
        ]


def test_a_command_in_a_job_file_is_also_split_at_no_break_spaces():
    assert split_words(Given("a\u00a0b 'c\u00a0d'")) == ["a", "b", "c\u00a0d"]
