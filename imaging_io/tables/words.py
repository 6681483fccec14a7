"""The words by which `private_values` tells labels from what identifies a person. None has an accent."""

import re
import unicodedata
from typing import NamedTuple, Self


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# In a header.
_ID_WORDS = _words(
    """id ids no nr num number numero nummer pt pat patient patienten paciente mrn urn nhs chi ssn record chart
    account acct accession ref identifier dob born birth yob geb geburtsjahr zip postcode plz phone tel"""
)
_NOTE_WORDS = _words("note notes comment comments remark remarks report text history impression befund bemerkung")
_MEASURE_WORDS = _words(
    """count counts n total sum mean median max min cells nuclei mitoses nodes lymphocytes platelets plt wbc reads
    tiles patches pixels px voxels mutations copies load area volume size length width weight height diameter cm mm
    mm2 mm3 um um2 ml dose cost age days day weeks months years seconds time duration survival os pfs dfs rfs dss
    pfi followup score level density anzahl alter tage"""
)

# In a header or a cell.
_LABEL_WORDS = _MEASURE_WORDS | _words(
    """label class category type subtype group arm cohort batch lab site centre center institution clinic university
    medical general diagnosis diagnose dx icd icdo snomed finding grade grading stage tnm gleason isup status outcome
    result response risk target truth prediction organ tissue location region side stain scanner vendor
    manufacturer model protocol kernel phase method procedure treatment therapy drug gene mutation variant marker sex
    gender race ethnicity country quality pattern severity year fold cluster
    yes true false positive negative pos neg present absent normal abnormal healthy control benign tumor tumour
    cancer disease lesion polyp cyst nodule mass invasive situ primary recurrent high low intermediate mild moderate
    severe well poor poorly good bad none other mixed equivocal complete partial stable progressive alive dead
    deceased living male female left right upper lower central bilateral luminal basal triple ductal lobular
    follicular zone papillary serous mucinous solid acinar diffuse intestinal squamous cell wild wildtype
    mutant amplified never former current smoker frozen biopsy resection surgery asian caucasian hispanic african
    american white black lung breast colon rectum liver kidney prostate skin brain stomach pancreas ovary
    bladder thyroid bone lymph chest head neck abdomen pelvis heart fat muscle stroma mucosa debris background covid
    stroke fracture aperio leica hamamatsu philips ventana siemens toshiba canon zeiss olympus train test validation"""
)
_LABEL_STEMS = re.compile(
    r".{2,}(omas?|itis|osis|plasia|plastic|pathy|ectomy|therapy|emia|cytes?|cytic|trophy|thorax|ology|genic|oid|mab)"
    r"|(adeno|carcino|malign|metasta|histol|patholog(?!ist)|neoplas|necro|inflam|pneumo|embol|ha?emorr|atyp|epitheli|fibro).*"
)

# Common given names and surnames. Those that are also classes, such as White, Barrett or Clark, are not here.
PERSON_NAMES = _words(
    """aaron adam ahmed ahmad aisha alan albert alex alexander ali alice amanda amir amy ana andrea andreas andrew
    angela ann anna anne anthony antonio arjun barbara ben benjamin betty bob brian carl carla carlos carmen carol
    catherine charles charlotte chloe chris christine christopher claire claudia dan daniel dave david deborah diana
    dmitri donald donna dorothy edward elena elizabeth emily emma eric erika eva eve fatima francesco frank gary
    george giovanni giulia giuseppe hannah hans harry hassan helen helga henry hiroshi ian ibrahim ingrid isabel ivan
    jack jacob james jane janet jason jean jennifer jessica joao joe johann john jorge jose joseph juan julia julie
    jurgen karen karl kate kenneth kevin klaus lars laura linda lisa luca lucia lucy luis marco margaret maria marie
    mario martha martin mary matthew mei michael michelle miguel mohamed mohammed muhammad nancy natalia nicole olga
    oliver olivia omar pablo patricia paul pedro peter pierre priya rachel rahul raj rebecca richard robert roberto
    ruth sabine sam samuel sandra sara sarah sergei sofia sophie stefan stephen steven susan thomas tom ursula victor
    wei william wolfgang yuki yusuf zoe
    adams allen anderson baker bauer becker bernard bianchi campbell carter chan chen choi cohen collins costa davies
    davis diaz doe dubois dupont edwards evans fernandez ferrari fischer garcia gomez gonzalez gupta hansen harris
    hernandez hoffmann huang hughes ivanov jackson jansen jensen johansson johnson jones kaur kelly khan kim kowalski
    kumar lee lewis li liu lopez martinez meyer miller mitchell moore morris muller mueller murphy mustermann nakamura
    nelson nguyen nielsen novak okafor oliveira park patel perez petrov phillips ramirez roberts robinson rodriguez
    rossi russo sanchez santos sato schmidt schneider schulz scott shah sharma silva singh smith stewart suzuki
    tanaka taylor thompson torres tran wagner walker wang weber williams wilson wong wright wu yang yilmaz zhang zhao"""
)


class Heading(NamedTuple):
    """What a column's header hints at."""

    names_id: bool
    names_label: bool
    names_measure: bool
    names_note: bool

    @classmethod
    def of(cls, header: str) -> Self:
        words = words_of(header)
        ids = [word for word in words if word in _ID_WORDS or word.endswith(("nummer", "number", "nr"))]
        is_count = len(words) > 1 and ids == words[:1] and words[0] in ("no", "num", "number")  # as in num_glands
        is_measure = is_count or not _MEASURE_WORDS.isdisjoint(words)
        is_label = is_measure or any(map(is_label_word, words)) or ("hospital" in words and not ids)
        return cls(bool(ids) and not is_count, is_label, is_measure, not _NOTE_WORDS.isdisjoint(words))


def words_of(text: str) -> list[str]:
    """In lower case and without accents: HospitalNo, hospital_no and "Hospital No." give the same two."""
    plain = "".join(letter for letter in unicodedata.normalize("NFD", text) if not unicodedata.combining(letter))
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", plain).lower())


def is_label_word(word: str) -> bool:
    return not _LABEL_WORDS.isdisjoint((word, word.removesuffix("s"))) or bool(_LABEL_STEMS.fullmatch(word))
