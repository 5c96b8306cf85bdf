"""The page that shows what a calibration found."""

from hf_halluguard.artifacts.calibration import Calibration
from hf_halluguard.report import plots
from hf_halluguard.report.pages import data_url, render


def calibration_page(calibration: Calibration) -> str:
    sources = calibration.config.calibrated_on
    arrays = {name: tensor.numpy() for name, tensor in calibration.tensors.items()}
    figures = {}
    if "savae" in sources:
        true, false = arrays["report.true_mentions"], arrays["report.false_mentions"]
        figures["Fixation"] = plots.fixation_histogram(arrays["report.fixation_histogram"], sources["savae"]["tau"])
        figures["NVAR by head"] = plots.head_map(arrays["savae.nvar"], arrays["savae.heads"])
        if len(true) + len(false):
            figures["NVAR of mentions"] = plots.mentions("NVAR", true[:, 0], false[:, 0])
        if sources["savae"]["tau"]:
            figures["Sinks"] = plots.sink_places(arrays["report.sink_places"])
            if len(true) + len(false):
                figures["VASR of mentions"] = plots.mentions("VASR", true[:, 1], false[:, 1])
    frontiers = {
        name: data_url(plots.frontier(name, source["plain"], source["trials"]).savefig, "png")
        for name, source in sources.items()
        if source.get("trials")
    }
    pictures = {name: data_url(figure.savefig, "png") for name, figure in figures.items()}
    return render("calibration.html", config=calibration.config, pictures=pictures, frontiers=frontiers)
