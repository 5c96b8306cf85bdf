"""The page that shows where a model looked for each word."""

from dataclasses import asdict

from hf_halluguard.calibration.inspection import Inspection
from hf_halluguard.report.pages import data_url, render

_LONGEST_EDGE = 900


def explanation_page(inspection: Inspection) -> str:
    photo = inspection.photo.copy()
    photo.thumbnail((_LONGEST_EDGE, _LONGEST_EDGE))
    data = {
        "boxes": inspection.boxes,
        "sinks": inspection.sinks,
        "lens": inspection.lens,
        "texts": [[asdict(word) for word in words] for words in inspection.texts.values()],
    }
    return render("explanation.html", inspection=inspection, photo=data_url(photo.save, "jpeg"), data=data)
