"""The readers of object annotations and of template photographs."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw
from scipy import ndimage

from keras_capsnet import UserError
from keras_capsnet.data.options import ReaderOptions
from keras_capsnet.data.raw_dataset import ReadRequest
from keras_capsnet.data.readers.objects import frames, has_annotations, read_annotated_frames, read_templates

pytestmark = pytest.mark.usefixtures("empty_working_directory")

HEADER, PADDING = "file,label,x,y,angle,length\n", [-1, 0, 0, 0, 0, 0, 0]
YOLO_BOX = "1 0.5 0.25 0.2 0.1\n"


def write_files(files, images=""):
    """Write text files, and 200×100 images with the space-separated names `images`, in the directory `data`."""
    for name, content in (files | dict.fromkeys(images.split())).items():
        (path := Path("data", name)).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("L", (200, 100)).save(path)
        else:
            path.write_text(content, encoding="utf-8")


def read_frames(path="data", **options):
    assert has_annotations(Path(path))
    return read_annotated_frames(Path(path), ReadRequest(ReaderOptions(**options)))


def assert_labels(raw, expected, split="train"):
    assert raw.splits[split].labels.dtype == "float32"
    np.testing.assert_allclose(raw.splits[split].labels, expected, atol=1e-3)


def get_file_names(raw):
    return {name: [Path(file).name for file in split.names] for name, split in raw.splits.items()}


def format_coco(*annotations, file_name="a.png", categories=({"id": 1, "name": "nut"},), size=(200, 100)):
    images = [{"id": 7, "file_name": file_name, "width": size[0], "height": size[1]}]
    entries = [{"id": index, "image_id": 7, "category_id": 1} | each for index, each in enumerate(annotations)]
    return json.dumps({"images": images, "annotations": entries, "categories": categories})


def test_csv_splits_share_classes_and_padding():
    train = HEADER + "b.png,nut,10,20,-90,30\na.png,bolt,1.5,2,,8\nb.png,bolt,50,60,45,9\nc.png,,,,,\n"
    images = "train/a.png train/b.png train/c.png train/d.png test/a.png"
    write_files({"train/objects.csv": train, "test/objects.csv": HEADER + "a.png,axle,5,6,7,8"}, images)
    raw = read_frames()
    assert raw.label_names == ["axle", "bolt", "nut"] and "2 without objects" in raw.notes["Files"]
    first, second = [[1, 1.5, 2, 0, 8, 0, 0], PADDING], [[2, 10, 20, 270, 30, 0, 360], [1, 50, 60, 45, 9, 0, 360]]
    assert_labels(raw, [first, second, [PADDING] * 2, [PADDING] * 2])
    assert_labels(raw, [[[0, 5, 6, 7, 8, 0, 360], PADDING]], "test")
    assert get_file_names(read_frames("data/test")) == get_file_names(read_frames("data/test/objects.csv"))
    assert list(read_frames("data/test").splits) == ["train"]


@pytest.mark.parametrize(
    "text",
    [
        "Line 3\n\nFile;Label;X;Y;Angle;Length;Width\na.png;007;10,5;20;90°;30;4\n",
        "width,length,angle_rad,y,x,class,filename\n4,30,1.570796,20,10.5,007,C:\\frames\\a.png\n",
        "file\tlabel\tx (px)\ty (px)\tangle\tlength\twidth\r\na\t007\t10.5\t20\t450\t30\t4\r\n",
    ],
)
def test_csv_dialects_give_equal_labels(text):
    write_files({"objects.csv": text}, "images/a.png")
    raw = read_frames()
    assert raw.label_names == ["007"]
    assert_labels(raw, [[[0, 10.5, 20, 90, 30, 4, 360]]])


def test_mostly_unannotated_directory_is_not_used_as_negatives():
    write_files({"objects.csv": HEADER + "a.png,nut,5,6,7,8"}, "a.png b.png c.png")
    raw = read_frames()
    assert get_file_names(raw) == {"train": ["a.png"]} and "2 in all" in raw.notes["Skipped"]


def test_csv_split_and_group_columns():
    rows = "a.png,nut,5,6,7,8,train,v1\nb.png,nut,5,6,7,8,val,v2\n"
    write_files({"objects.csv": HEADER.strip() + ",split,video\n" + rows}, "a.png b.png c.png")
    raw = read_frames(group="video")
    assert get_file_names(raw) == {"train": ["a.png"], "validation": ["b.png"]}
    assert raw.splits["validation"].groups.tolist() == [["v2"]]
    assert read_frames(group="^.").splits["train"].groups.tolist() == [["a"]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a.png,nut,5,6,7,8\nz.png,nut,5,6,7,8", r"Line 3 of data.objects.csv: the image 'z.png' is not under"),
        ("b.png,nut,5,6,7,8", "Line 2 .* could be any of"),
        ("a.png,nut,5,6,7,0", "Line 2 .* length that is not positive"),
        ("a.png,nut,5,180,7,8", "Line 2 .* far outside"),
        ("a.png,nut,5,,7,8", "Line 2 .* 'y', is empty"),
        ("a.png,nut,5,6,left,8", "Line 2 .* holds 'left'"),
        ("a.png,,5,6,7,8", "Line 2 .* no label"),
        ("a.png,nut,0.5,0.6,7,0.1", "Line 2 .* Convert x, y and length to pixels"),
        ("\n".join(f"a.png,nut,5,6,{angle},8" for angle in (-3.1, -1.2, 0.3, 1.4, 2.9)), "radians"),
        ("a.png,nut,5,6,7,8\na.png,Nut,9,6,7,8", "Line 3 .* one class or two"),
        ("a.png,,,,,", "annotates no object"),
    ],
)
def test_invalid_csv_is_rejected(rows, message):
    write_files({"objects.csv": HEADER + rows}, "a.png left/b.png right/b.png")
    with pytest.raises(UserError, match=message):
        read_frames()


def test_object_count_is_limited(monkeypatch):
    monkeypatch.setattr(frames, "MAX_OBJECTS_PER_FRAME", 2)
    write_files({"objects.csv": HEADER + "a.png,nut,5,6,7,8\n" * 3}, "a.png")
    with pytest.raises(UserError, match=r"a\.png has 3 objects"):
        read_frames()


@pytest.mark.parametrize(
    ("image", "label", "names"),
    [
        ("{}/images", "{}/labels", {"data.yaml": "train: ../train/images\nval: ../val/images\nnames: [z, no]"}),
        ("images/{}", "labels/{}", {"a.yml": "path: /x\ntrain: images/train\nval: images/val\nnames: {1: no, 0: z}"}),
        ("images/{}", "labels/{}", {"classes.txt": "z\nno\n"}),
        ("obj_{}_data", "obj_{}_data", {"obj.names": "z\r\nno"}),
    ],
)
def test_yolo_layouts(image, label, names):
    labels = {f"{label.format(split)}/a.txt": YOLO_BOX for split in ("train", "val")}
    write_files(names | labels, "{0}/a.png {0}/b.png {1}/a.png".format(*map(image.format, ("train", "val"))))
    raw, single = read_frames(), read_frames(Path("data", image.format("val").removesuffix("/images")))
    assert raw.label_names == single.label_names == ["z", "no"]
    assert get_file_names(raw) == {"train": ["a.png", "b.png"], "validation": ["a.png"]}
    assert_labels(raw, [[[1, 100, 25, 0, 40, 10, 0]], [PADDING]])
    assert_labels(single, [[[1, 100, 25, 0, 40, 10, 0]]])


def test_yaml_file_with_image_lists():
    files = {"set.yaml": "train: one.txt\ntest: two.txt\nnames: [a, b]", "one.txt": "./images/a.png\n"}
    files |= {"two.txt": "/old/images/b.png", "labels/a.txt": YOLO_BOX, "labels/b.txt": ""}
    write_files(files, "images/a.png images/b.png")
    assert get_file_names(read_frames("data/set.yaml")) == {"train": ["a.png"], "test": ["b.png"]}


@pytest.mark.parametrize(
    ("row", "config", "expected"),
    [
        ("0.5 0.5 0.1 0.3 0.98", "", [100, 50, 90, 30, 20, 0]),
        ("0,5 0,5 0,2 0,3", "", [100, 50, 0, 40, 30, 0]),
        ("0.25 0.5 0.28 0.58 0.48 0.28 0.45 0.2", "", [73, 39, 36.87, 50, 10, 180]),
        ("0.1 0.1 0.5 0.2 0.3 0.7", "", [60, 40, 0, 80, 60, 0]),
        ("0.1 0.1 0.5 0.1 0.35 0.7 0.25 0.7", "", [60, 40, 0, 80, 60, 0]),
        ("0.5 0.5 0.2 0.1 0.45 0.5 2 0 0 0", "", [100, 50, 0, 40, 10, 0]),
        ("0.5 0.5 0.2 0.1 0.45 0.5 0.55 0.5", "kpt_shape: [2, 2]", [100, 50, 0, 40, 10, 0]),
    ],
)
def test_yolo_row_types(row, config, expected):
    write_files({"labels/a.txt": f"0 {row}", "data.yaml": f"names: [nut]\n{config}"}, "images/a.png")
    assert_labels(read_frames(), [[[0, *expected]]])


def test_yolo_coordinates_refer_to_the_upright_image():
    write_files({"a.txt": YOLO_BOX})
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.new("L", (100, 200)).save("data/a.jpg", exif=exif)
    raw = read_frames()
    assert raw.label_names == ["0", "1"]
    assert_labels(raw, [[[1, 100, 25, 0, 40, 10, 0]]])


def test_roboflow_versions_form_one_group_despite_different_labels():
    write_files({"a_jpg.rf.1.txt": YOLO_BOX, "a_jpg.rf.2.txt": YOLO_BOX * 2}, "a_jpg.rf.1.jpg a_jpg.rf.2.jpg")
    assert len(np.unique(read_frames().splits["train"].groups)) == 1


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"labels/a.txt": YOLO_BOX + "2 0.5 0.5 0.1 0.1"}, r"Line 2 of .*a\.txt has the class index 2"),
        ({"labels/a.txt": "0 100 50 20 20"}, "Line 1 .* from 0 to 1"),
        ({"labels/a.txt": YOLO_BOX + "0 0.5 0.5"}, "Line 2 .* at least 4"),
        ({"labels/a.txt": "0 0.5 0.5 -0.1 0.1"}, "Line 1 .* negative"),
        ({"images/a.jpg": None}, "could annotate"),
        ({"labels/classes.txt": "b\na"}, "different classes"),
    ],
)
def test_invalid_yolo_is_rejected(files, message):
    write_files({"classes.txt": "a\nb", "labels/a.txt": YOLO_BOX} | files, "images/a.png")
    with pytest.raises(UserError, match=message):
        read_frames()


@pytest.mark.parametrize(
    ("annotations", "images"), [("{}/_annotations.coco.json", "{}"), ("annotations/instances_{}2017.json", "{}2017")]
)
def test_coco_layouts(annotations, images):
    categories = [{"id": 0, "name": "parts", "supercategory": "none"}]
    categories += [{"id": key, "name": name, "supercategory": "parts"} for key, name in ((1, "nut"), (5, "bolt"))]
    boxes = {"bbox": [10, 20, 30, 40], "category_id": 5}, {"bbox": [0, 0, 99, 99], "iscrowd": 1}
    files = {annotations.format("train"): format_coco(*boxes, categories=categories)}
    files[annotations.format("val")] = format_coco(categories=categories[::-1])
    write_files(files, " ".join(f"{images.format(split)}/a.png" for split in ("train", "val")))
    raw = read_frames()
    assert raw.label_names == ["nut", "bolt"] and "crowds" in raw.notes["Skipped"]
    assert_labels(raw, [[[1, 25, 40, 90, 40, 30, 0]]])
    assert_labels(raw, [[PADDING]], "validation")
    assert "val" in raw.splits["validation"].names[0]
    assert_labels(read_frames(Path("data", annotations.format("train"))), raw.splits["train"].labels)


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        ({"bbox": [50, 40, 10, 30, 20]}, [50, 40, 110, 30, 10, 180]),
        ({"bbox": [50, 40, 30, 10], "attributes": {"rotation": 20}}, [65, 45, 160, 30, 10, 180]),
        ({"bbox": [50, 40, 30, 10], "attributes": {"rotation": 0}, "iscrowd": 1}, [65, 45, 0, 30, 10, 0]),
    ],
)
def test_coco_rotations(annotation, expected):
    write_files({"result.json": format_coco(annotation)}, "a.png")
    assert_labels(read_frames(), [[[0, *expected]]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_coco({"bbox": [1, 2, 3, 4]}, file_name="z.png"), "Image 7 .* 'z.png' is not under"),
        (format_coco({"bbox": [1, 2, 3, 4]}, size=(400, 200)), "200×100 pixels .* 400×200"),
        (format_coco({"bbox": [1, 2, 3, 4], "category_id": 9}), "Annotation 0 .* category_id=9"),
        (format_coco({"bbox": [1, 2]}), r"Annotation 0 .* bbox=\[1, 2\]"),
        (format_coco({"bbox": [1, 2, 3, 4]})[:-3], "not valid JSON"),
    ],
)
def test_invalid_coco_is_rejected(text, message):
    write_files({"result.json": text}, "a.png")
    with pytest.raises(UserError, match=message):
        read_frames()


@pytest.mark.parametrize(
    ("files", "images"),
    [
        ({"labels.csv": "file,label\na.png,cat"}, "a.png"),
        ({"objects.csv": "file,x,y\na.png,1,2"}, "a.png"),
        ({"labels.csv": "file,label,x,y,angle\na.png,cat,1,2,3"}, "a.png"),
        ({"objects.csv": "label,x,y,angle,length\ncat,1,2,3,4"}, ""),
        ({"cat/a.txt": YOLO_BOX, "classes.txt": "cat\ndog", "info.json": '{"images": 2}'}, "cat/a.png dog/a.png"),
        ({"data.yaml": "train: train\nnames: [cat, dog]"}, "train/cat/a.png train/dog/a.png"),
        ({"labels/a.txt": "3 cats"}, "images/a.png"),
        ({"a.txt": "3 12.5 40 7 9"}, "a.png"),
        ({"train.txt": YOLO_BOX, "test.txt": YOLO_BOX, "empty.json": "", "bad.yaml": "["}, ""),
    ],
)
def test_other_sources_have_no_annotations(files, images):
    write_files(files, images)
    assert not any(map(has_annotations, [Path("data"), *Path("data").glob("*.csv"), Path("missing")]))


def create_washer_alpha(size=120):
    radius = np.hypot(*(np.mgrid[:size, :size] + 0.5 - size / 2))
    return (0.36 * size - radius + 0.5).clip(0, 1) * (radius - 0.15 * size + 0.5).clip(0, 1)


def read_composite(alpha, color, background, suffix="png", noise=0):
    pixels = alpha[..., None] * color + (1 - alpha[..., None]) * background
    pixels = pixels + np.random.default_rng(0).normal(0, noise, pixels.shape)
    Image.fromarray(pixels.round().clip(0, 255).astype("uint8")).save(path := Path(f"part.{suffix}"), quality=85)
    return read_templates(path)["part"][0]


def compute_iou(template, alpha):
    return np.minimum(template[..., -1] / 255, alpha).sum() / np.maximum(template[..., -1] / 255, alpha).sum()


@pytest.mark.parametrize("background", [(255, 255, 255), (128, 128, 128), (0, 0, 0), (40, 160, 70)])
def test_plain_background_is_removed_without_a_fringe(background):
    alpha, color = create_washer_alpha(), (200, 180, 150)
    template = read_composite(alpha, color, background)
    assert compute_iou(template, alpha) > 0.99
    assert np.abs(template[template[..., 3] > 25, :3] - np.array(color)).max() < 15
    assert compute_iou(read_composite(alpha, color, background, "jpg", noise=4), alpha) > 0.96
    assert compute_iou(read_composite(alpha[20:-20, 20:-20], color, background), alpha[20:-20, 20:-20]) > 0.99


@pytest.mark.parametrize("size", [160, 1100])
def test_gradient_and_shadow_are_background(size):
    alpha = create_washer_alpha(size)
    shadow = ndimage.uniform_filter(ndimage.uniform_filter(np.roll(alpha, size // 30, (0, 1)), size // 16), size // 16)
    background = (np.linspace(200, 240, size) * (1 - 0.3 * shadow))[..., None] * np.ones(3)
    assert compute_iou(read_composite(alpha, (90, 90, 90), background, "jpg", noise=3), alpha) > 0.96


def test_highlight_with_the_background_color_stays_opaque():
    radius = np.hypot(*(np.mgrid[:120, :120] - 59.5))
    alpha, color = (45.5 - radius).clip(0, 1), (330 - 8 * radius).clip(60, 255)[..., None] * np.ones(3)
    template = read_composite(alpha, color, 255)
    assert template.shape == (120, 120, 2) and compute_iou(template, alpha) > 0.99


def test_images_without_a_plain_background_are_opaque():
    ImageDraw.Draw(label := Image.new("L", (160, 80), 240)).text((10, 10), "LOT 4711\n230 V 50 Hz", 0, font_size=22)
    texture = np.random.default_rng(0).integers(0, 255, (12, 12, 3)).repeat(8, 0).repeat(8, 1)
    for pixels in (np.asarray(label)[..., None] * np.ones(3), texture):
        assert read_composite(np.ones(pixels.shape[:2]), pixels, 0)[..., -1].min() == 255


@pytest.mark.parametrize("noise", [0, 5])
def test_blank_photograph_is_rejected(noise):
    with pytest.raises(UserError, match=r"part\.jpg is blank"):
        read_composite(np.zeros((90, 90)), 0, np.full(3, 200), "jpg", noise)


def test_template_directories_keep_alpha_and_apply_orientation():
    write_files({"LICENSE": "text", "nut/notes.txt": "text"})
    pixels = np.random.default_rng(0).integers(0, 255, (6, 9, 4), "uint8")
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.fromarray(pixels).save("data/nut/1.png", exif=exif)
    Image.fromarray(pixels[..., 2:]).save("data/bolt.png")
    templates = read_templates(Path("data"))
    assert list(templates) == ["bolt", "nut"]
    np.testing.assert_array_equal(templates["nut"], [np.rot90(pixels, -1)])
    np.testing.assert_array_equal(templates["bolt"], [pixels[..., [2, 2, 2, 3]]])
    np.testing.assert_array_equal(read_templates(Path("data/bolt.png"))["bolt"], [pixels[..., 2:]])


def test_unannotated_frames_are_not_templates():
    write_files({f"frame_{index}.png": "" for index in range(257)})
    with pytest.raises(UserError, match="frames need annotations"):
        read_templates(Path("data"))
