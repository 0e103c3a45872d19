import struct
import subprocess
import threading
import time
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from slopecap.data import folders, load_images, pictures


def pixels_by_name(folder, *args, **options):
    data = load_images(folder, *args, **options)
    assert data.skipped == []
    return dict(zip(data.names, data.images.permute(0, 2, 3, 1).numpy().astype(int), strict=True))


def scene(width, height):
    coarse = np.random.default_rng(0).integers(0, 256, (6, 9, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def raw_png(width, height, depth, colour_type, rows, transparent=None):
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))]
    chunks += [(b"tRNS", transparent)] if transparent else []
    chunks += [(b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        for kind, body in chunks
    )


def test_every_mode_loads_with_transparency_on_white(tmp_path):
    cases = {
        "1.png": ("1", 1, (255, 255, 255)),
        "L.png": ("L", 70, (70, 70, 70)),
        "LA.png": ("LA", (0, 51), (204, 204, 204)),
        "P.png": ("P", (10, 20, 30), (10, 20, 30)),
        "RGB.png": ("RGB", (1, 2, 3), (1, 2, 3)),
        "RGBA.png": ("RGBA", (255, 0, 0, 51), (255, 204, 204)),
        "CMYK.tif": ("CMYK", (255, 0, 0, 0), (0, 255, 255)),
    }
    for name, (mode, colour, _) in cases.items():
        Image.new(mode, (8, 8), colour).save(tmp_path / name)
    loaded = pixels_by_name(tmp_path)
    for name, (_, _, expected) in cases.items():
        assert (loaded[name] == expected).all(), name


def test_a_transparent_colour_or_palette_entry_is_white(tmp_path):
    Image.new("P", (1, 1), (9, 9, 9)).save(tmp_path / "p.gif", transparency=0)
    Image.new("P", (1, 1), (9, 9, 9)).save(tmp_path / "p.png", transparency=b"\0")
    Image.new("RGB", (1, 1), (1, 2, 3)).save(tmp_path / "rgb.png", transparency=(1, 2, 3))
    (tmp_path / "grey4.png").write_bytes(raw_png(1, 1, 4, 0, b"\0\x50", b"\0\5"))
    (tmp_path / "grey16.png").write_bytes(raw_png(1, 1, 16, 0, b"\0\1\2", b"\1\2"))
    (tmp_path / "rgb16.png").write_bytes(raw_png(1, 1, 16, 2, b"\0abcdef", b"abcdef"))
    loaded = {name: pixels.item() for name, pixels in pixels_by_name(tmp_path).items()}
    assert loaded == dict.fromkeys(loaded, 255) and len(loaded) == 6


def test_channels_follow_the_pixels_not_the_file(tmp_path):
    Image.new("L", (8, 8), 10).save(tmp_path / "a.png")
    Image.new("RGB", (8, 8), (90, 90, 90)).save(tmp_path / "b.jpg")
    assert load_images(tmp_path).images[:, :, 0, 0].tolist() == [[10], [90]]
    assert load_images(tmp_path, channels=3).images.shape == (2, 3, 8, 8)
    Image.new("RGB", (8, 8), (255, 0, 0)).save(tmp_path / "c.png")
    assert load_images(tmp_path).images[:, :, 7, 7].tolist() == [[10] * 3, [90] * 3, [255, 0, 0]]
    assert load_images(tmp_path, channels=1).images[:, 0, 0, 0].tolist() == [10, 90, 76]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("a.png", "<u2"), ("a.tif", "<u2"), ("a.tif", ">u2"), ("a.pgm", "<i4"), ("a.tif", "<f4")],
)
def test_deep_images_are_scaled_not_clipped(tmp_path, name, dtype):
    values = [0, 0.5, 1] if dtype == "<f4" else [0, 32768, 65535]
    Image.fromarray(np.array([values], dtype)).save(tmp_path / name)
    assert load_images(tmp_path).images.flatten().tolist() == [0, 128, 255]


@pytest.mark.parametrize(("suffix", "tolerance"), [("png", 0), ("tif", 0), ("jpg", 2)])
@pytest.mark.parametrize("size", [(16, 24), None])
def test_every_exif_orientation_gives_the_upright_picture(tmp_path, suffix, tolerance, size):
    upright = scene(601, 401) if size else scene(64, 48)
    a = np.asarray(upright)
    t = a.transpose(1, 0, 2)
    stored = [a, a[:, ::-1], a[::-1, ::-1], a[::-1], t, t[::-1], t[::-1, ::-1], t[:, ::-1]]
    for orientation, array in enumerate(stored, 1):
        exif = Image.Exif()
        exif[0x0112] = orientation
        options = {"quality": 98, "subsampling": 0} if suffix == "jpg" else {}
        Image.fromarray(array).save(tmp_path / f"{orientation}.{suffix}", exif=exif, **options)
    expected = ImageOps.fit(upright, size[::-1]) if size else upright
    loaded = list(pixels_by_name(tmp_path, size).values())
    assert len(loaded) == 8
    for pixels in loaded:
        assert np.abs(pixels - loaded[0]).mean() <= tolerance
        assert np.abs(pixels - np.asarray(expected)).mean() < 2


def test_formats_suffixes_and_first_frames(tmp_path):
    red, blue = Image.new("RGB", (16, 16), "red"), Image.new("RGB", (16, 16), "blue")
    still = "a.JPG b.Jpeg c.jfif d.bmp e.ppm f.tga g.jp2 h.ico i.pcx j.sgi"
    for name in still.split():
        red.save(tmp_path / name)
    for name in ("k.gif", "l.webp", "m.TIFF", "n.png"):
        red.save(tmp_path / name, save_all=True, append_images=[blue])
    red.save(tmp_path / "no suffix", "PNG")
    red.save(tmp_path / "wrong suffix.jpg", "PNG")
    loaded = pixels_by_name(tmp_path)
    assert len(loaded) == 16
    assert all(np.abs(pixels - (255, 0, 0)).max() <= 4 for pixels in loaded.values())


def test_unreadable_files_are_named_on_every_load(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    Image.new("L", (8, 8)).save(tmp_path / "good.png")
    scene(200, 200).save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:2000])
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "text.png").write_text("404 not found")
    (tmp_path / "phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    (tmp_path / "huge.png").write_bytes(raw_png(16_000, 16_000, 8, 0, b""))
    Image.new("F", (8, 8), float("nan")).save(tmp_path / "nan.tif")
    expected = {
        "cut.jpg": "truncated",
        "empty.jpg": "empty",
        "huge.png": "250,000,000 pixels",
        "nan.tif": "nan",
        "phone.HEIC": "format",
        "text.png": "format",
    }
    for data in (load_images(tmp_path), load_images(tmp_path)):
        assert data.images.shape == (1, 1, 8, 8)
        for entry, (name, word) in zip(data.skipped, expected.items(), strict=True):
            assert name in str(entry) and word in entry.reason
    assert ImageFile.LOAD_TRUNCATED_IMAGES
    assert capfd.readouterr() == ("", "")


def test_postscript_starts_no_program(tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr(subprocess, "Popen", lambda *args, **_: started.append(args))
    for name, kind in (("a.png", "PNG"), ("b.eps", "EPS"), ("c.jpg", "EPS")):
        Image.new("L", (8, 8)).save(tmp_path / name, kind)
    assert [entry.name for entry in load_images(tmp_path).skipped] == ["b.eps", "c.jpg"]
    assert started == []


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photo_loads(tmp_path):
    Image.new("L", (16320, 12240), 77).save(tmp_path / "phone.jpg")
    limit = Image.MAX_IMAGE_PIXELS
    assert (load_images(tmp_path).images == 77).all()
    assert limit == Image.MAX_IMAGE_PIXELS


def test_pictures_past_the_budget_are_decoded_alone(tmp_path, monkeypatch):
    for i in range(32):
        Image.new("L", (20, 20)).save(tmp_path / f"{i}.png")
    alone, fit = threading.Lock(), pictures.fit

    def exclusive_fit(*args):
        assert alone.acquire(blocking=False)
        time.sleep(0.001)  # lets the other threads in, if they can
        alone.release()
        return fit(*args)

    monkeypatch.setattr(pictures, "fit", exclusive_fit)
    monkeypatch.setattr(pictures, "PIXELS_AT_ONCE", 300)
    monkeypatch.setattr(folders, "_THREADS", 4)
    monkeypatch.setattr(folders, "_THUMBNAIL_BYTES", 0)
    assert len(pixels_by_name(tmp_path)) == 32


@pytest.mark.parametrize(
    ("sizes", "options", "expected"),
    [
        ([(64, 40), (64, 40)], {}, (40, 64)),
        ([(65, 40), (65, 40)], {}, (32, 32)),
        ([(20, 20), (20, 20), (21, 20)], {}, (32, 32)),
        ([(200, 90), (20, 20)], {"default_size": 48}, (48, 48)),
        ([(200, 90), (5, 70)], {"size": 28}, (28, 28)),
        ([(200, 90), (1, 1)], {"size": (48, 80)}, (48, 80)),
    ],
)
def test_sizes(tmp_path, sizes, options, expected):
    for i, size in enumerate(sizes):
        Image.new("L", size, 10 * i).save(tmp_path / f"{i}.png")
    images = load_images(tmp_path, **options).images
    assert images.shape == (len(sizes), 1, *expected)
    assert all((image == 10 * i).all() for i, image in enumerate(images))


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_resizing_is_antialiased_and_takes_the_centre(tmp_path, name):
    wide = np.zeros((330, 990), np.uint8)
    wide[:, 300:690] = np.indices((330, 390)).sum(axis=0) % 2 * 255
    Image.fromarray(wide).save(tmp_path / name)
    assert np.abs(pixels_by_name(tmp_path, 28)[name] - 127.5).max() < 3


def test_pngsuite(shared_data):
    loaded = pixels_by_name(shared_data / "formats" / "pngsuite")
    assert len(loaded) == 16
    assert len(np.unique(loaded["basn0g16.png"])) > 200
    for name in ("basn4a08.png", "basn4a16.png", "basn6a08.png", "basn6a16.png", "tbrn2c08.png"):
        assert (loaded[name][0, 0] == 255).all()


def test_real_photos_under_exif_orientations(shared_data):
    first, *others = pixels_by_name(shared_data / "formats" / "exif-orientation").values()
    assert len(others) == 3 and all(np.abs(other - first).mean() < 2 for other in others)


def test_real_photos_match_a_full_decode(shared_data):
    data = load_images(shared_data / "flowers")
    assert data.classes == ["daisy", "dandelion", "roses", "sunflowers", "tulips"]
    assert data.images.shape == (1000, 3, 32, 32)
    for name, image in list(zip(data.names, data.images, strict=True))[::50]:
        with Image.open(shared_data / "flowers" / name) as photo:
            expected = np.asarray(ImageOps.fit(photo.convert("RGB"), (32, 32)), int)
        assert np.abs(image.permute(1, 2, 0).numpy() - expected).mean() < 2
