"""Photos and files as people have them."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from families import photo
from PIL import Image

from hf_halluguard import HalluGuardError
from hf_halluguard.data.coco import Annotations
from hf_halluguard.data.corrections import read_corrections
from hf_halluguard.data.photos import Photo, find_photos, readable
from hf_halluguard.data.vocabulary import Vocabulary
from hf_halluguard.evaluation.chair import score_file


def test_a_folder_as_people_have_it(tmp_path, caplog):
    (tmp_path / "trip").mkdir()
    Image.new("L", (8, 4), 200).save(tmp_path / "grey.JPG")
    Image.new("CMYK", (8, 4), (0, 0, 0, 0)).save(tmp_path / "trip" / "print.jpeg")
    Image.new("RGBA", (8, 4), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    Image.new("I;16", (8, 4), 200 * 256).save(tmp_path / "deep.png")
    Image.new("RGB", (8, 4), "white").save(tmp_path / "web.WebP")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (4, 8), "white").save(tmp_path / "turned.jpg", exif=exif)
    for name in ("notes.txt", "._grey.JPG", "broken.jpg"):
        (tmp_path / name).write_text("no photo")
    opened = [each() for each in readable(find_photos(tmp_path))]
    assert {(image.mode, image.size) for image in opened} == {("RGB", (8, 4))}
    assert sorted(image.getpixel((0, 0))[0] for image in opened) == [200, 200, 255, 255, 255, 255]
    assert [record.getMessage().count("broken.jpg") for record in caplog.records] == [1]


def test_no_photos(tmp_path):
    with pytest.raises(HalluGuardError, match="no photos"):
        find_photos(tmp_path)
    with pytest.raises(HalluGuardError, match=r"gone\.jpg"):
        Photo.at(tmp_path / "gone.jpg")()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '\n{"image": "00.png", "question": "What?", "answer": "A dog, asleep."}\r\n\n'),
        ("a.json", '[{"Image": "photos/00.png", "Question": "What?", "Answer": "A dog, asleep."}]'),
        ("a.csv", 'image,question,answer\n00.png,What?,"A dog, asleep."\n'),
        ("a.CSV", "\ufeffMy fixes;;\r\n\r\nAnswer; Image;QUESTION\r\nA dog, asleep.;00.png ;What?\r\n;;\r\n"),
        ("a.tsv", "image\tquestion\tanswer\n00.png\tWhat?\tA dog, asleep."),
    ],
)
def test_corrections_in_any_form(album, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    (row,) = read_corrections(tmp_path / name, album[0])
    assert (row.photo(), row.question, row.answer) == (photo(0), "What?", "A dog, asleep.")


def test_rlhf_v_parquet(tmp_path):
    photo().save(content := io.BytesIO(), "png")
    text = json.dumps({"question": "What?", "chosen": "A dog.", "rejected": "A cat."})
    pq.write_table(
        pa.Table.from_pylist([{"idx": 0, "image": {"bytes": content.getvalue(), "path": None}, "text": text}]),
        tmp_path / "v.parquet",
    )
    (row,) = read_corrections(tmp_path / "v.parquet")
    assert (row.photo(), row.answer) == (photo(), "A dog.")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("image,question,answer\n", "no rows"),
        ("image,question\n00.png,What?", "no header row"),
        ("image,question,answer\n00.png,What?,Yes\n00.png,What?,", "line 3: the answer is empty"),
        ("image,question,answer\n00.png,What?,A dog, asleep", "line 2: more cells"),
        ("image,question,answer\n99.png,What?,Yes", r"line 2: the image .*99\.png is missing"),
    ],
)
def test_bad_corrections_are_named(album, tmp_path, text, cause):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(HalluGuardError, match=cause):
        read_corrections(tmp_path / "a.csv", album[0])


@pytest.mark.parametrize(
    ("ids", "cause"), [([0, 77], "line 2: image 77 is in none"), ([1, "01.png"], "line 2: .* has a caption already")]
)
def test_bad_captions_are_named(album, tmp_path, ids, cause):
    (tmp_path / "c.jsonl").write_text("\n".join(json.dumps({"image_id": each, "caption": "A dog."}) for each in ids))
    with pytest.raises(HalluGuardError, match=cause):
        score_file(tmp_path / "c.jsonl", Annotations(album[1]))


@pytest.mark.parametrize(
    ("text", "objects"),
    [
        ("Two Buses and some knives.", ["bus", "knife"]),
        ("A hot dog by a teddy bear.", ["hot dog", "teddy bear"]),
        ("It is hot. Dogs rest.", ["dog"]),
        ("A baby elephant on train tracks.", ["elephant"]),
        ("Women and a dog-shaped cloud.", ["person"]),
    ],
)
def test_vocabulary(text, objects):
    assert [mention.category for mention in Vocabulary.coco().mentions(text)] == objects
