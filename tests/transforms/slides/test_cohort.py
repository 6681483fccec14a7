import pytest

from imaging_io.dataset.manifest import Feature
from imaging_io.errors import UsageError
from tests.label_tables import cohort_settings, labels_of, settle, splits_of
from transforms.cohort.append import by_every_key
from transforms.cohort.members import Subject
from transforms.cohort.placing import place_subjects
from transforms.cohort.slide_names import SlideName
from transforms.slides.settle import settle_slides

HALVES = "train=0.5,test=0.5"
TUPAC = {"label_key": "row_number", "label_columns": "tumor_score,molecular_score"}
PAIRS = [f"s{number}" for number in range(24)]


def table(header, row):
    return f"slide,{header}\n" + "".join(f"{name},{row(number)}\n" for number, name in enumerate(PAIRS))


def assert_together(cohort, size):
    places = [place.side for place in cohort.placements]
    assert all(len(set(places[start : start + size])) == 1 for start in range(0, len(places), size))
    assert {split for split, _ in places} == {"train", "test"}


@pytest.mark.parametrize(
    "text",
    [
        "2,0.5\n1,-0.25\n3,1\n\n",
        "2;0,5\n1;-0,25\n3;1",
        "Scores\n2,0.5\nNA,NA\n3,1\n",
        "tumor_score,molecular_score\n2,.5\n1,0\n3,1",
    ],
)
def test_row_n_is_slide_n_even_when_slides_are_missing(tmp_path, text):
    cohort = settle(tmp_path, text, ["TUPAC-TE-001", "TUPAC-TR-001", "TUPAC-TR-003", "TUPAC-TR-004"], **TUPAC)
    assert labels_of(cohort) == {
        "TUPAC-TR-001": {"tumor_score": 2, "molecular_score": 0.5},
        "TUPAC-TR-003": {"tumor_score": 3, "molecular_score": 1.0},
    }


def test_a_half_filled_first_row_is_not_taken_for_a_title(tmp_path):
    assert labels_of(settle(tmp_path, "2,\n1,0.5\n3,0.7\n", ["t-2"], **TUPAC))["t-2"]["tumor_score"] == 1


@pytest.mark.parametrize(
    ("text", "names", "cause"),
    [
        ("2,0.5\n\n3,1\n", ["t-1"], "row 2, is blank"),
        ("\n2,0.5\n3,1\n", ["t-1"], "row 1, is blank"),
        ("2,0.5\n3,1\n", ["t-1", "u-01"], "both claim row 1"),
        ("grade,score\n2,0.5\n3,1\n", ["t-1"], "no column tumor_score"),
    ],
)
def test_row_numbers_never_shift_silently(tmp_path, text, names, cause):
    with pytest.raises(UsageError, match=cause):
        settle(tmp_path, text, names, **TUPAC)


TCGA = ["TCGA-A1-A0SB-01Z-00-DX1.f00d", "TCGA-A1-A0SB-11A-01-TS1.beef", "TCGA-A2-A04P-01Z-00-DX1.cafe"]


def test_a_clinical_table_joins_by_tcga_patient(tmp_path):
    cohort = settle(tmp_path, "bcr_patient_barcode\tage\nTCGA-A1-A0SB\t70\ntcga-a2-a04p\t[Not Available]\n", TCGA)
    assert [slide.labels for slide in cohort.slides] == [{"age": 70}, {"age": 70}, {"age": None}]
    assert cohort.slides[0].group == cohort.slides[1].group != cohort.slides[2].group
    assert cohort.facts["notes"][-1].endswith("2 primary tumour (-01), 1 normal tissue (-11); 2 diagnostic, 1 frozen.")
    assert "A0SB" not in str(cohort.facts)


@pytest.mark.parametrize("key", ["TCGA-A1-A0SB-01", "TCGA-A1-A0SB-01Z", "TCGA-A1-A0SB-01Z-00-DX1"])
def test_a_longer_barcode_labels_only_its_own_sample(tmp_path, key):
    assert labels_of(settle(tmp_path, f"sample,g\n{key},1\n", TCGA)) == {TCGA[0]: {"g": 1}}


def test_a_patient_regex_joins_and_groups(tmp_path):
    cohort = settle(
        tmp_path, "patient,g\np1,1\np2,2\n", ["p1", "p1_b", "p2_a"], patient_regex=r"^(p\d+)", splits=HALVES
    )
    assert [slide.labels["g"] for slide in cohort.slides] == [1, 1, 2]
    assert cohort.slides[0].split == cohort.slides[1].split != cohort.slides[2].split


def test_a_slide_does_not_borrow_the_row_of_its_patient_s_other_slide(tmp_path):
    assert labels_of(settle(tmp_path, f"slide,patient,g\n{TCGA[0]},TCGA-A1-A0SB,1\n", TCGA[:2])) == {TCGA[0]: {"g": 1}}


@pytest.mark.parametrize(
    ("header", "row", "flags", "size"),
    [
        ("Patient ID", lambda n: f" p {n // 2}" if n % 2 else f"P{n // 2}", {}, 2),
        ("patient,block", lambda n: f"P{n // 2},B{n}", {"group_by": "block"}, 2),
        ("patient", lambda n: f"P{n // 2}", {"group_by": "slide"}, 2),
        ("patient,site", lambda n: f"P{n // 2},S{n // 4}", {"group_by": "site"}, 4),
        ("mouse", lambda n: f"M{n // 3}", {"group_by": "mouse"}, 3),
        ("case_id,patient_id", lambda n: f"{n},{n // 2}", {}, 2),
        ("patient,mouse", lambda n: f"X,M{n // 3}", {"group_by": "mouse", "ignore_patients": True}, 3),
    ],
)
def test_a_patient_stays_in_one_split_and_fold(tmp_path, header, row, flags, size):
    for seed in range(3):
        cohort = settle(tmp_path, table(header, row), PAIRS, splits=HALVES, folds=2, seed=seed, **flags)
        assert_together(cohort, size)
        assert [slide.labels["fold"] for slide in cohort.slides] == [place.fold for place in cohort.placements]
    assert set(cohort.features) <= {"fold", "site"} and cohort.features["fold"] == Feature("int64", classes=(0, 1))


def test_a_dicom_slide_is_grouped_by_its_header():
    slides = [SlideName(name, name, f"P{number // 2}") for number, name in enumerate(PAIRS)]
    cohort, *_ = settle_slides(slides, None, cohort_settings(splits=HALVES), (), lambda _: {})
    assert_together(cohort, 2)
    assert cohort.facts["grouped_by"] == "PatientID"


def test_a_series_with_no_patient_is_known_by_its_uid_wherever_it_lies():
    here, there = (Subject(path, ids={"study": None, "series": "1.2"}) for path in ("/a/1.dcm", "/b/1.dcm"))
    assert len({place_subjects([one], None, cohort_settings(), {}).placements[0].group for one in (here, there)}) == 1
    with pytest.raises(UsageError, match="--group_by=series"):
        place_subjects([here], None, cohort_settings(splits=HALVES), {})


def test_stratify_may_go_by_a_column_that_is_not_stored(tmp_path):
    text = table("g,Rare", lambda n: f"0,{int(n < 2)}")
    for seed in range(8):
        splits = splits_of(
            settle(
                tmp_path, text, PAIRS, splits=HALVES, group_by="slide", stratify="rare", label_columns="g", seed=seed
            )
        )
        assert splits["s0"] != splits["s1"]


def test_the_table_s_split_column_is_followed_unless_splits_are_given(tmp_path):
    text = "slide,Split\na,Train\nb,train \nc,val\n"
    assert splits_of(settle(tmp_path, text, "abc", group_by="slide")) == {"a": "train", "b": "train", "c": "val"}
    assert set(splits_of(settle(tmp_path, text, "abc", splits=HALVES, group_by="slide")).values()) == {"train", "test"}


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("slide,patient,split\na,Smith,train\nb,SMITH,test\n", {}, "a.svs in train and .*b.svs in test"),
        ("slide,split\na,train\nb,\n", {}, "row 3, has no split"),
        ("slide,split\na,../up\nb,train\n", {}, "cannot name a split"),
        ("slide,split\na,index\nb,train\n", {}, "is taken"),
        ("slide,patient\na,Smith\nb,\n", {"splits": HALVES}, "patient of .*b.svs is not known"),
        (None, {"folds": 2}, "--group_by=slide"),
        (None, {"splits": HALVES, "group_by": "slid"}, "neither a column"),
        (None, {"patient_regex": r"\d+"}, "matches no slide"),
        (None, {"balance": "g"}, "needs a label table"),
        ("slide,g\na,0\nb,1\n", {"stratify": "h"}, "no column h"),
        ("slide,g\na,0\nb,1\n", {"keep_fraction": "g:2=0.5"}, "those of g are 0, 1"),
        ("slide,g,h\na,0,0\nb,1,1\n", {"balance": "h", "label_columns": "g"}, "Add h to --label_columns"),
        ("slide,g,split\na,0,fit\nb,1,test\n", {"balance": "g", "group_by": "slide"}, "split column has none"),
        ("slide,Patienten-ID,split\na,Smith,train\nb,Smith,test\n", {}, "patient of .*a.svs is not known"),
        ("slide,fold\na,0\nb,1\n", {"folds": 2, "group_by": "slide"}, "--folds stores fold"),
    ],
)
def test_what_could_leak_or_mislead_is_refused(tmp_path, text, flags, cause):
    with pytest.raises(UsageError, match=cause) as refusal:
        settle(tmp_path, text, "ab", **flags)
    assert "smith" not in str(refusal.value).lower()


@pytest.mark.parametrize(
    ("unlabelled", "statuses"), [("fail", ["failed"] * 2), ("skip", ["skipped"] * 2), ("keep", ["skipped", None])]
)
def test_an_unlabelled_slide_is_kept_only_where_its_patient_has_no_other_split(tmp_path, unlabelled, statuses):
    slides = settle(tmp_path, f"slide,g\n{TCGA[0]},1\n", TCGA, unlabelled=unlabelled).slides
    assert [slide.error and slide.error.status for slide in slides] == [None, *statuses]
    assert (slides[0].split, slides[2].split, slides[2].labels) == ("train", "unlabelled", {"g": None})


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"splits": "train=0.8,test=0.1"}, "add up to 1"),
        ({"splits": "train=1,test=0"}, "above 0"),
        ({"splits": "train=0.5,Train=0.5"}, "twice"),
        ({"splits": "_work=1"}, "cannot name"),
        ({"splits": "fit=1", "balance": "g"}, "named train"),
        ({"keep_fraction": "g=0.5"}, "column:class=share"),
        ({"keep_fraction": "g:0=0.5,G:0=0.2"}, "twice"),
        ({"patient_regex": "("}, "not a regular expression"),
        ({"label_key": "slide"}, "--labels_csv"),
        ({"ignore_patients": True}, "needs --group_by"),
    ],
)
def test_bad_flags_are_refused(flags, cause):
    with pytest.raises(UsageError, match=cause):
        cohort_settings(**flags)


def test_an_append_knows_a_site_by_any_of_its_patients_that_has_records(tmp_path):
    text = "slide,patient,site\n" + "".join(f"{n},p{n},s{n % 2}\n" for n in range(6))
    flags = {"splits": "train=0.5,test=0.5", "group_by": "site"}
    first = settle(tmp_path, text, "0123", **flags)
    for survivor, placement in zip(first.slides, first.placements, strict=True):
        earlier = by_every_key([placement], first.link)
        newcomer = str(4 + int(survivor.slide_id) % 2)
        assert (
            settle(tmp_path, text, [newcomer, str(9 - int(newcomer))], earlier, **flags).slides[0].split
            == survivor.split
        )


def places_of(cohort):
    return by_every_key(cohort.placements, cohort.link)


def test_an_append_knows_slides_whose_patient_ids_were_corrected(tmp_path):
    first = settle(tmp_path, "slide,patient\na,1\nb,2\n", "ab", splits=HALVES)
    for seed in range(4):
        renamed = "slide,patient\na,x\nb,y\nc,x\n"
        later = splits_of(settle(tmp_path, renamed, "abc", places_of(first), splits=HALVES, seed=seed))
        assert later == splits_of(first) | {"c": splits_of(first)["a"]}
    with pytest.raises(UsageError, match="another split"):
        settle(tmp_path, "slide,patient\na,1\nb,1\n", "ab", places_of(first), splits=HALVES)


def test_an_append_counts_each_earlier_patient_once(tmp_path):
    text = "slide,patient\na,1\nb,1\nc,1\nd,1\ne,2\nf,3\ng,4\n"
    first = settle(tmp_path, text, "abcde", splits=HALVES)
    assert set(splits_of(settle(tmp_path, text, "fg", places_of(first), splits=HALVES)).values()) == {"train", "test"}
