import io
import struct
import subprocess
import sys
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from edge.imaging import reader
from edge.imaging.reader import ImageReadError, find_images, read_image


@pytest.fixture(scope="module")
def bgr(row):
    return cv2.GaussianBlur(row.render_view(3.2)[0][:96, :128], (0, 0), 2)


def to_pillow(bgr):
    return Image.fromarray(bgr[..., ::-1])


def measure_difference(path, bgr):
    return np.abs(read_image(path).astype(int) - bgr).mean()


@pytest.mark.parametrize(
    "name", ["a.png", "a.JPG", "a.jfif", "叶 子.webp", "a.tiff", "a.bmp", "a.heic", "a.avif"]
)
def test_every_format_is_found_and_gives_the_same_pixels(tmp_path, bgr, name):
    pillow_heif.register_heif_opener()
    options = {} if "tiff" in name else {"quality": 100}
    to_pillow(bgr).save(tmp_path / name, **options)
    [path] = find_images([tmp_path])
    assert measure_difference(path, bgr) < 2.5


def test_heic_named_jpg_is_read_in_a_fresh_process(tmp_path, bgr):
    pillow_heif.from_pillow(to_pillow(bgr)).save(tmp_path / "a.heic")
    path = (tmp_path / "a.heic").rename(tmp_path / "a.jpg")
    script = "from edge.imaging.reader import *; import sys; "
    script += "print(read_image(Path(sys.argv[1])).shape)"
    output = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert output.strip() == "(96, 128, 3)"


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (2, np.fliplr),
        (3, lambda image: np.rot90(image, 2)),
        (6, np.rot90),
        (8, lambda image: np.rot90(image, -1)),
    ],
)
def test_exif_rotation_is_applied_once(tmp_path, bgr, suffix, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    to_pillow(stored(bgr)).save(tmp_path / f"a.{suffix}", exif=exif)
    assert measure_difference(tmp_path / f"a.{suffix}", bgr) < 5


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_sixteen_bits_are_scaled_and_not_clipped(tmp_path, bgr, suffix):
    cv2.imwrite(str(tmp_path / f"colour.{suffix}"), bgr.astype(np.uint16) * 257)
    cv2.imwrite(str(tmp_path / f"grey.{suffix}"), bgr[..., 1].astype(np.uint16) * 257)
    assert measure_difference(tmp_path / f"colour.{suffix}", bgr) == 0
    assert measure_difference(tmp_path / f"grey.{suffix}", bgr[..., [1, 1, 1]]) == 0


def test_transparent_pixels_become_white(tmp_path, bgr):
    bgra = cv2.cvtColor(bgr, cv2.COLOR_BGR2BGRA)
    bgra[:40, :, 3] = 0
    cv2.imwrite(str(tmp_path / "a.png"), bgra)
    read = read_image(tmp_path / "a.png")
    assert (read[:40] == 255).all()
    assert (read[40:] == bgr[40:]).all()


def test_cmyk_is_converted(tmp_path, bgr):
    to_pillow(bgr).convert("CMYK").save(tmp_path / "a.jpg", quality=98)
    assert measure_difference(tmp_path / "a.jpg", bgr) < 3


def test_colour_profile_is_applied(tmp_path, bgr):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # The same profile with red and green primaries exchanged, and pixels to match.
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"gXYZ", b"rXYZ").replace(b"????", b"gXYZ")
    to_pillow(bgr[..., [0, 2, 1]]).save(tmp_path / "a.png", icc_profile=swapped)
    assert measure_difference(tmp_path / "a.png", bgr) < 1


def test_bad_files_name_their_cause(tmp_path, bgr):
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "text.jpg").write_text("not a photo")
    for suffix in (".jpg", ".png", ".webp"):
        encoded = cv2.imencode(suffix, bgr)[1].tobytes()
        (tmp_path / f"cut{suffix}").write_bytes(encoded[: len(encoded) * 2 // 3])
    causes = {"absent.jpg": "No such file", "empty.jpg": "empty", "text.jpg": "not an image"}
    for name, cause in (
        causes | dict.fromkeys(["cut.jpg", "cut.png", "cut.webp"], "damaged")
    ).items():
        with pytest.raises(ImageReadError, match=f"{name}: .*{cause}"):
            read_image(tmp_path / name)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(("side", "cause"), [(20_000, "250 megapixels"), (15_500, "PNG is 150")])
def test_oversized_image_is_refused_before_decoding(tmp_path, side, cause):
    png = bytearray(cv2.imencode(".png", np.zeros((8, 8, 3), np.uint8))[1])
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "a.png").write_bytes(png)
    with pytest.raises(ImageReadError, match=cause):
        read_image(tmp_path / "a.png")


def test_large_image_is_reduced_in_strips(tmp_path, bgr, monkeypatch):
    monkeypatch.setattr(reader, "LARGE_IMAGE_PIXELS", 1000)
    monkeypatch.setattr(reader, "STRIP_PIXELS", 3000)
    cv2.imwrite(str(tmp_path / "a.png"), bgr)
    expected = cv2.resize(bgr, (32, 24), interpolation=cv2.INTER_AREA)
    assert np.abs(read_image(tmp_path / "a.png", 20).astype(int) - expected).max() <= 1
    assert np.array_equal(read_image(tmp_path / "a.png"), bgr)


def test_tiff_pages_are_listed_without_thumbnails(tmp_path, bgr):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        for page_bgr, subfile_type in ((bgr, 0), (bgr[:8, :8], 1), (bgr // 2, 2)):
            file.write(page_bgr[..., ::-1], subfiletype=subfile_type)
    assert reader.list_page_indices(tmp_path / "a.tif") == [0, 2]
    assert np.array_equal(read_image(tmp_path / "a.tif", page_index=2), bgr // 2)


def test_linked_directories_are_searched_once(tmp_path):
    for name in ("root/real", "elsewhere"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "a.jpg").touch()
    links = {"linked": "elsewhere", "twice": "elsewhere", "alias": "root/real", "up": "."}
    for name, target in links.items():
        (tmp_path / "root" / name).symlink_to(tmp_path / target)
    (tmp_path / "elsewhere/loop").symlink_to(tmp_path / "root")
    assert [path.parent.name for path in find_images([tmp_path / "root"])] == ["linked", "real"]


def test_image_without_suffix_is_found_by_content(tmp_path, bgr):
    to_pillow(bgr).save(tmp_path / "scan", "PNG")
    (tmp_path / "LICENSE").write_text("text")
    assert list(find_images([tmp_path])) == [tmp_path / "scan"]


@pytest.mark.filterwarnings("ignore")
@given(
    st.sampled_from(["JPEG", "PNG", "WEBP", "TIFF"]), st.integers(20, 400), st.binary(max_size=6)
)
def test_corrupt_file_gives_an_image_or_photo_error(tmp_path, bgr, image_format, offset, noise):
    buffer = io.BytesIO()
    to_pillow(bgr[:16, :16]).save(buffer, image_format)
    damaged = bytearray(buffer.getvalue())
    damaged[offset : offset + len(noise)] = noise
    (tmp_path / "a.jpg").write_bytes(damaged)
    try:
        assert read_image(tmp_path / "a.jpg").shape[2] == 3
    except ImageReadError as error:
        assert "a.jpg" in str(error)


def test_directories_are_searched_in_natural_order_without_stray_files(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("10.jpg", "2.JPG", "._2.JPG", "Thumbs.db", "sub/1.png"):
        (tmp_path / name).touch()
    assert [path.name for path in find_images([tmp_path])] == ["2.JPG", "10.jpg", "1.png"]
