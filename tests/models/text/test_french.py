import time
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from panurge_models.text.french import normalize_cased, normalize_spoken, normalize_written


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Bonjour, Paris\u202f! « Ça va\u00a0? »", "bonjour paris ça va"),
        ("L\u2019eau, l'eau, l' eau, l\u02bceau", "l'eau l'eau l'eau l'eau"),
        ("Il dit 'oui' aujourd'hui", "il dit oui aujourd'hui"),
        ("Peut-être, dit\u2011il — arc-en-ciel", "peut être dit il arc en ciel"),
        ("Œuvre, cœur, ex æquo, \ufb01n", "oeuvre coeur ex aequo fin"),
        (unicodedata.normalize("NFD", "Été à Noël"), "été à noël"),
        ("ɛ\u0301 ώ anti\u00adgel", "ɛ\u0301 ώ antigel"),
        ("en 2008.", "en deux mille huit"),
        ("21, 71, 80 et 91", "vingt et un soixante et onze quatre vingts et quatre vingt onze"),
        ("10 000, 10\u00a0000, 10\u202f000, 10.000", "dix mille " * 3 + "dix mille"),
        ("1 234 567", "un million deux cent trente quatre mille cinq cent soixante sept"),
        ("en 1990 200 fois", "en mille neuf cent quatre vingt dix deux cents fois"),
        ("le 3 2008", "le trois deux mille huit"),
        ("3,5 et 3,05 et 0,250", "trois virgule cinq et trois virgule zéro cinq et zéro virgule deux cent cinquante"),
        ("1 000,5", "mille virgule cinq"),
        ("tapez 1,2,3 ou 1, 2", "tapez un deux trois ou un deux"),
        ("version 2.5", "version deux point cinq"),
        ("1er 1re 1ère 1ers 1ᵉʳ", "premier première première premiers premier"),
        ("2e 2ème 2nd 2nde 3èmes", "deuxième deuxième second seconde troisièmes"),
        ("5e 9e 11e 21e", "cinquième neuvième onzième vingt et unième"),
        ("80e 200e 1 000e 1000000e", "quatre vingtième deux centième millième millionième"),
        ("Le XIXe, le Ve siècle, François Ier. Vie", "le dix neuvième le cinquième siècle françois premier vie"),
        ("50 %, 1 €, 2,5€", "cinquante pour cent un euro deux virgule cinq euros"),
        ("à 21h, 1 h 05, 08h00, 3 hommes", "à vingt et une heures une heure cinq huit heures trois hommes"),
        ("-5°, 10-12, n° 7", "moins cinq degrés dix douze numéro sept"),
        ("06 12, 3D, H2O, 5 ans", "zéro six douze trois d h deux o cinq ans"),
        ("2½, R&D", "deux un demi r et d"),
        ("10h30min, 12h5, 2 h 5 fois", "dix heures trente douze heures cinq deux heures cinq fois"),
        ("$5, 1 000 000 €, 20 °C", "cinq dollars un million d'euros vingt degrés celsius"),
        ("1 er, 1ière, 19 e siècle, 2d, 2de, 2 de", "premier première dix neuvième siècle second seconde deux de"),
        ("la Ve République, Ire République, Louis XIV", "la cinquième république première république louis quatorze"),
        ("Malcolm X, son ire, IV", "malcolm x son ire iv"),
        ("1/2, 3/4, 1/2/20, 10²", "un demi trois quarts un deux vingt dix deux"),
        ("... !", ""),
    ],
)
def test_text_is_normalized_to_its_spoken_form(text, expected):
    assert normalize_spoken(text) == expected


def test_written_form_keeps_case_and_punctuation():
    actual = normalize_written("L\u2019œuvre  n° 21, c'est 3,5\u202f%…")
    assert actual == "L'œuvre numéro vingt et un, c'est trois virgule cinq pour cent..."


@pytest.mark.parametrize("text", ["« Où\u202f? » dit-il, l\u2019œil… 2.", "Où? dit il, l'oeil... deux."])
def test_cased_form_has_punctuation_as_words(text):
    assert normalize_cased(text) == "Où ? dit il , l'oeil ... deux ."


@given(st.text(st.sampled_from("0123456789 ,.-'\u2019%€°$/hèerndXIVÉœ²½٣\u202f") | st.characters(), max_size=30))
def test_any_text_is_normalized_to_words_without_digits(text):
    spoken = normalize_spoken(text)
    assert spoken == " ".join(spoken.split())
    assert not any(map(str.isdecimal, spoken))
    assert not set(spoken) & set(",.-<\0")
    assert normalize_spoken(normalize_written(text)) == spoken


@pytest.mark.parametrize("pattern", ["9", "1,", "1 000 ", "1.111", "qu", "X", "a'"])
@pytest.mark.slow
def test_long_lines_cause_no_catastrophic_backtracking(pattern):
    start_seconds = time.process_time()
    assert normalize_spoken(pattern * 20_000 + "' 1")
    assert time.process_time() - start_seconds < 5
