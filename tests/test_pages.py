"""The explanation page and the calibration report, in headless Chromium."""

import os
import shutil
from dataclasses import replace

import pytest
import torch
from cases import calibration_for
from families import build, photo
from selenium import webdriver

import hf_halluguard as hg
from hf_halluguard.calibration.inspection import inspect
from hf_halluguard.data.photos import Photo
from hf_halluguard.report.calibration import calibration_page
from hf_halluguard.report.explanation import explanation_page
from hf_halluguard.runtime.geometry import token_boxes
from hf_halluguard.runtime.responder import Responder

MARKUP = "</script></title><img src=x onerror='document.title=1'>"
QUIET = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
)


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromedriver"):
        pytest.skip("chromedriver is not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or ""
    for flag in QUIET.split() + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def show(browser, folder, page):
    (folder / "page.html").write_text(page, encoding="utf-8")
    browser.get((folder / "page.html").as_uri())
    return lambda selector: browser.find_elements("css selector", selector)


def test_explanation(browser, tiny, tmp_path):
    sinks = {"savae.sink_vocabulary": torch.arange(0, 60, 2), "savae.tau": torch.tensor(3)}
    inspection = inspect(
        Responder(*tiny), Photo("", photo()), MARKUP, {"tlvs": "tlvs"}, calibration_for(tiny[0]).updated(sinks), 8
    )
    words = inspection.texts["tlvs"]
    words[0], inspection.lens[words[0].most_attended[0]][0] = replace(words[0], text=MARKUP), MARKUP
    find = show(browser, tmp_path, explanation_page(inspection))
    assert (browser.title, find("section:last-child .word")[0].text, find("#lens td")[1].text) == (MARKUP,) * 3
    assert len(find("img")) == 2
    assert 0 < len(find("#all_heads .sink")) == len(inspection.sinks) < 16

    find("section:last-child .word")[2].send_keys(webdriver.Keys.TAB)
    assert words[3].text in find("#current")[0].text
    assert find("#strength-value")[0].text == f"{words[3].strength:.2f}"
    drawn = [float(cell.get_attribute("fill-opacity")) for cell in find("#chosen_heads rect")]
    assert drawn == pytest.approx([0.85 * each / 99 for each in words[3].chosen_heads])
    assert not [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"]


def test_calibration_report(browser, tiny, album, tmp_path):
    calibration = hg.calibrate(
        *tiny, album[0], annotations=album[1], methods="savae", tau=3, trials=2, max_new_tokens=12
    )
    find = show(browser, tmp_path, calibration_page(calibration))
    drawn = {image.get_attribute("alt") for image in find("img") if image.get_property("naturalWidth")}
    assert drawn == {
        "Fixation",
        "NVAR by head",
        "NVAR of mentions",
        "VASR of mentions",
        "Sinks",
        "Tuning frontier of savae",
    }


@pytest.mark.parametrize(
    ("family", "first", "area"),
    [
        ("LLaVA-1.5", [0.25, 0, 0.375, 0.25], 0.5),  # a centre crop
        ("Idefics3", [0, 0, 0.25, 0.5], 2),  # two tiles, then an overview
        ("LLaVA-NeXT", [0, 0, 0.25, 0.25], 2),
        ("Qwen2.5-VL", [0, 0, 0.2, 0.5], 1),
        ("Mistral 3", [0, 0, 0.25, 0.5], 1),
        ("Gemma 3", [0, 0, 0.5, 0.5], 1),
    ],
)
def test_heat_maps_follow_crops_tiles_and_grids(family, first, area):
    boxes = token_boxes(Responder(*build(family)), (64, 32))
    assert boxes[0].tolist() == pytest.approx(first, abs=0.04)
    assert float((boxes[:, 2:] - boxes[:, :2]).prod(-1).sum()) == pytest.approx(area, rel=0.15)
