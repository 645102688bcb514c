from hypothesis import given
from hypothesis import strategies as st

from panurge.data.text_overlap import find_contained_texts, hash_texts

TEXTS = st.lists(st.text("ab", max_size=10).map(" ".join), max_size=8)


@given(TEXTS, TEXTS)
def test_hashes_find_the_texts_that_a_substring_search_finds(needles, haystacks):
    expected = {
        (row, column)
        for row, needle in enumerate(needles)
        for column, haystack in enumerate(haystacks)
        if len(needle.split()) >= 5 and needle in haystack
    }
    actual = set(map(tuple, find_contained_texts(hash_texts(needles), hash_texts(haystacks), 5).tolist()))
    assert actual <= expected
    assert all({pair[side] for pair in actual} == {pair[side] for pair in expected} for side in (0, 1))
