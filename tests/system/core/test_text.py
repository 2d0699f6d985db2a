"""Quoting, as a real shell reads it."""

import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.core.text import quote


@settings(max_examples=40)
@given(st.text(st.characters(exclude_characters="\0", codec="utf-8")))
def test_a_quoted_word_reaches_the_shell_unchanged(word):
    assert subprocess.check_output(["bash", "-c", f"printf %s {quote(word)}"]).decode() == word
