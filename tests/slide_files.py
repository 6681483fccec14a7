"""Writes small slides of each format, and damages them."""

import hashlib
import struct
from itertools import pairwise
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import tifffile
from PIL import ImageCms
from pydicom import Dataset, FileMetaDataset, encaps, uid

# codec: the TIFF tags that go with it.
CODECS = {
    "rgb": {
        "compression": "jpeg",
        "photometric": "rgb",
        "compressionargs": {"outcolorspace": "rgb"},
        "subsampling": (1, 1),
    },
    "ycbcr": {"compression": "jpeg", "photometric": "ycbcr", "subsampling": (2, 2)},
    "jpeg2000": {"compression": 33005, "photometric": "rgb"},
    "jpeg2000_ycbcr": {"compression": 33003, "photometric": "rgb"},
    "deflate": {"compression": "adobe_deflate", "photometric": "rgb"},
}


def picture(width=700, height=500, seed=0):
    """Pink tissue with purple nuclei, all over and nowhere the same."""
    rng = np.random.default_rng(seed)
    coarse = rng.random((height // 9 + 2, width // 9 + 2, 2), np.float32)
    nuclei, stroma = cv2.split(cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC))
    haematoxylin, eosin = 0.1 + 2.5 * (nuclei - 0.6).clip(0), 0.35 + 0.5 * stroma
    density = haematoxylin[..., None] * [0.65, 0.70, 0.29] + eosin[..., None] * [0.15, 0.85, 0.45]
    return (243 * np.exp(-density)).astype(np.uint8)


def reduced(pixels, factor):
    """The mean of each whole square."""
    height, width = pixels.shape[0] // factor, pixels.shape[1] // factor
    return cv2.resize(pixels[: height * factor, : width * factor], (width, height), interpolation=cv2.INTER_AREA)


def psnr(first, second):
    assert first.shape == second.shape
    return 10 * np.log10(255**2 / max(np.mean((first.astype(float) - second) ** 2), 1e-9))


def tiles_of(pixels, side):
    """Row by row, padded with black as scanners do."""
    padded = np.pad(pixels, ((0, -pixels.shape[0] % side), (0, -pixels.shape[1] % side), (0, 0)))
    rows, columns = range(0, padded.shape[0], side), range(0, padded.shape[1], side)
    return [padded[y : y + side, x : x + side].copy() for y in rows for x in columns]


def encode(tile, codec):
    if codec == "deflate":
        return bytes(imagecodecs.zlib_encode(tile, level=1))
    if codec == "jpeg2000_ycbcr":
        ycbcr = np.ascontiguousarray(cv2.cvtColor(tile, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]])
        return bytes(imagecodecs.jpeg2k_encode(ycbcr, level=45, codecformat="j2k", mct=False))
    if codec == "jpeg2000":
        return bytes(imagecodecs.jpeg2k_encode(tile, level=45, codecformat="j2k"))
    space, sampling = ("RGB", "444") if codec == "rgb" else ("YCbCr", "420")
    return bytes(imagecodecs.jpeg8_encode(tile, level=92, colorspace="RGB", outcolorspace=space, subsampling=sampling))


def split_jpeg(stream):
    """A JPEG's tables, and the rest as Aperio stores it: no tables, no colour marker, components numbered from 0."""
    tables, rest, at = b"", b"", 2
    while True:
        marker, length = struct.unpack_from(">HH", stream, at)
        segment = bytearray(stream[at : at + 2 + length])
        at += 2 + length
        if marker in (0xFFDB, 0xFFC4):
            tables += segment
        elif marker == 0xFFC0:
            segment[10::3] = range(3)
            rest += segment
        elif marker == 0xFFDA:
            segment[5:11:2] = range(3)
            return b"\xff\xd8" + tables + b"\xff\xd9", b"\xff\xd8" + rest + segment + stream[at:]


def write_level(tiff, pixels, codec="rgb", tile=128, absent=(), **tags):
    encoded, tables = [encode(part, codec) for part in tiles_of(pixels, tile)], None
    if codec in ("rgb", "ycbcr"):
        tables, encoded = split_jpeg(encoded[0])[0], [split_jpeg(stream)[1] for stream in encoded]
    stored = (b"" if number in absent else data for number, data in enumerate(encoded))
    layout = {"shape": pixels.shape, "dtype": "uint8", "tile": (tile, tile), "jpegtables": tables, "metadata": None}
    tiff.write(stored, **layout, **CODECS[codec], **tags)


def write_svs(path, pixels=None, *, mpp=0.5, power=20, codec="rgb", tile=128, levels=(1, 4), absent=None, icc=None):
    """An Aperio slide with a thumbnail, a label and a macro image. `absent` maps a level to tiles to leave out."""
    pixels = picture() if pixels is None else pixels
    fields = "".join(f"|{name} = {value}" for name, value in (("AppMag", power), ("MPP", mpp)) if value)
    header = f"Aperio Image Library v11.2.1\r\n{pixels.shape[1]}x{pixels.shape[0]}{fields}"
    green = np.full_like(reduced(pixels, 8), (0, 200, 0))
    with tifffile.TiffWriter(path) as tiff:
        for number, factor in enumerate(levels):
            missing = (absent or {}).get(number, ())
            write_level(tiff, reduced(pixels, factor), codec, tile, missing, description=header, iccprofile=icc)
            if number == 0:
                tiff.write(reduced(pixels, 7), description=header, metadata=None)
        for name, kind in ("label", 1), ("macro", 9):
            tiff.write(green, description=f"Aperio Image Library v11.2.1\n{name} 1x1", subfiletype=kind, metadata=None)
    return str(path)


def write_ome(path, pixels=None, *, mpp=0.5, channels="interleaved", levels=(1, 2, 4), **metadata):
    """A lossless OME-TIFF pyramid. `channels` is interleaved, planar (in one page) or pages."""
    pixels = picture() if pixels is None else pixels
    axes = {"interleaved": "YXS", "planar": "SYX", "pages": "CYX"}[channels]
    tags = {"tile": (128, 128), "compression": "zlib", "photometric": "minisblack" if channels == "pages" else "rgb"}
    metadata = {"axes": axes, "PhysicalSizeX": mpp, "PhysicalSizeY": mpp} | metadata
    with tifffile.TiffWriter(path, ome=True) as tiff:
        for factor in levels:
            level = reduced(pixels, factor) if axes == "YXS" else np.moveaxis(reduced(pixels, factor), 2, 0)
            role = {"subifds": len(levels) - 1, "metadata": metadata} if factor == 1 else {"subfiletype": 1}
            tiff.write(level, planarconfig="separate" if channels == "planar" else None, **tags, **role)
    return str(path)


def write_philips(path, pixels=None, *, mpp=0.5, absent=()):
    """A Philips TIFF, which OpenSlide reads."""
    pixels = picture(768, 512) if pixels is None else pixels

    def attribute(name, content):
        return f'<Attribute Name="{name}">{content}</Attribute>'

    def objects(kind, contents):
        return (
            "<Array>"
            + "".join(f'<DataObject ObjectType="{kind}">{each}</DataObject>' for each in contents)
            + "</Array>"
        )

    spacings = [attribute("DICOM_PIXEL_SPACING", f'"{mpp * n / 1000}" "{mpp * n / 1000}"') for n in (1, 2)]
    sequence = attribute("PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE", objects("PixelDataRepresentation", spacings))
    image = objects("DPScannedImage", [attribute("PIM_DP_IMAGE_TYPE", "WSI") + spacings[0] + sequence])
    images = attribute("PIM_DP_SCANNED_IMAGES", image)
    xml = f'<?xml version="1.0"?><DataObject ObjectType="DPUfsImport">{images}</DataObject>'
    with tifffile.TiffWriter(path) as tiff:
        write_level(tiff, pixels, "ycbcr", absent=absent, description=xml, software="Philips DP v1.0")
        write_level(tiff, reduced(pixels, 2), "ycbcr", subfiletype=1)
    return str(path)


def write_scn(path, pixels=None, *, mpp=0.5, corner=(512, 256), size=(2048, 1024), macro_inset=None, others=()):
    """A Leica slide of `size` pixels, of which only `pixels` at `corner` were scanned.

    The macro photograph stops `macro_inset` pixels short of each edge. `others` holds more pairs of pixels and corner.
    A list of pictures in place of one is a stack of focal planes.
    """
    pixels, pages = picture(768, 512) if pixels is None else pixels, []

    def nanometres(name, pair):
        return f'{name}X="{round(pair[0] * mpp * 1000)}" {name}Y="{round(pair[1] * mpp * 1000)}"'

    def image(planes, corner, extent, factors, power):
        dimensions = ""
        for z, plane in enumerate(planes):
            for r, factor in enumerate(factors):
                height, width, _ = (level := reduced(plane, factor)).shape
                dimensions += f'<dimension sizeX="{width}" sizeY="{height}" r="{r}" z="{z}" ifd="{len(pages)}"/>'
                pages.append(level)
        return f"""<image><pixels>{dimensions}</pixels>
            <view {nanometres("size", extent)} {nanometres("offset", corner)}/>
            <scanSettings><objectiveSettings><objective>{power}</objective></objectiveSettings><illuminationSettings>
            <illuminationSource>brightfield</illuminationSource></illuminationSettings></scanSettings></image>"""

    images = ""
    for scan, at in (pixels, corner), *others:
        planes = scan if isinstance(scan, list) else [scan]
        images += image(planes, at, planes[0].shape[1::-1], (1, 4), 20)
    if macro_inset is not None:
        extent = np.subtract(size, 2 * macro_inset)
        images = image([np.zeros((64, 128, 3), np.uint8)], (macro_inset, macro_inset), extent, (1,), 1.25) + images
    xml = f"""<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
        <collection {nanometres("size", size)}>{images}</collection></scn>"""
    with tifffile.TiffWriter(path) as tiff:
        write_level(tiff, pages[0], description=xml, resolution=(1e4 / mpp, 1e4 / mpp), resolutionunit="centimeter")
        for page in pages[1:]:
            write_level(tiff, page)
    return str(path)


def ventana_stitching(frame, areas, direction, overlap):
    """The XML that places a BIF's frames. `overlap(column)` is what a frame shares with those to its left and above.

    An area is its first column and row, its numbers of columns and rows, and its bottom left corner on the stage.
    """
    joint = 'FlagJoined="1" Confidence="{}" Direction="{}" Tile1="{}" Tile2="{}" OverlapX="{}" OverlapY="{}"'
    infos = origins = ""
    for index, (column, row, columns, rows, x, y) in enumerate(areas):
        numbers = np.arange(1, rows * columns + 1).reshape(rows, columns)
        numbers[1::2] = numbers[1::2, ::-1]  # bottom row first
        pairs = [(100 - n % 8, direction, r[n - 1], r[n], overlap(n)[0], 0) for r in numbers for n in range(1, columns)]
        pairs += [(100, "UP", a[n], b[n], 0, overlap(n)[1]) for a, b in pairwise(numbers) for n in range(columns)]
        joints = "".join(f"<TileJointInfo {joint.format(*pair)}/>" for pair in pairs)
        infos += f"""<ImageInfo AOIScanned="1" AOIIndex="{index}" Width="{frame[0]}" Height="{frame[1]}"
            NumRows="{rows}" NumCols="{columns}" Pos-X="{x}" Pos-Y="{y}">{joints}</ImageInfo>"""
        origins += f'<AOI{index} OriginX="{column * frame[0]}" OriginY="{row * frame[1]}"/>'
    xml = f'<EncodeInfo Ver="2"><SlideStitchInfo>{infos}</SlideStitchInfo><AoiOrigin>{origins}</AoiOrigin></EncodeInfo>'
    return xml.encode()


def write_bif(path, pixels=None, *, mpp=0.5, direction=None, overlaps=None):
    """A Ventana slide. With a `direction` it lists its joints; `overlaps` gives columns their overlap on the left."""
    pixels = picture(768, 512) if pixels is None else pixels
    frames, stitching = pixels, None
    if direction:
        rows, columns = pixels.shape[0] // 128, pixels.shape[1] // 128
        shared = [(overlaps or {}).get(column, 0) for column in range(columns)]
        frames = np.hstack([pixels[:, x : x + 128] for x in 128 * np.arange(columns) - np.cumsum(shared)])
        stitching = ventana_stitching((128, 128), [(0, 0, columns, rows, 0, 0)], direction, lambda n: (shared[n], 0))
    return write_bif_frames(path, frames, stitching, mpp=mpp)


def write_bif_frames(path, frames, stitching, *, mpp=0.5, levels=2, **options):
    """`frames` is the picture of all the frames side by side. Each further level is half of the one before."""
    xmp = f'<iScan Magnification="20" ScanRes="{mpp}"/>'.encode()
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(reduced(frames, 8), description="Label Image", metadata=None, extratags=[(700, 1, len(xmp), xmp)])
        for n in range(levels):
            tags = [(700, 1, len(stitching), stitching)] if stitching and not n else []
            description = f"level={n} mag={20 / 2**n:g} quality=92"
            write_level(tiff, reduced(frames, 2**n), description=description, extratags=tags, **options)
    return str(path)


def write_mrxs(path, pixels=None, *, mpp=0.5, tile=128):
    """A MIRAX slide of one level: a preview, and a folder of the same name that holds the pixels."""
    pixels = picture(768, 512) if pixels is None else pixels
    folder = Path(path).with_suffix("")
    folder.mkdir()
    Path(path).write_bytes(encode(reduced(pixels, 8), "ycbcr"))
    images = [encode(part, "ycbcr") for part in tiles_of(pixels, tile)]
    (folder / "Data0000.dat").write_bytes(b"".join(images))
    slide_id, starts = "0" * 32, np.cumsum([0, *map(len, images)])
    root = 5 + len(slide_id) + 8  # after the version, the id and the two root pointers
    numbers = [root, root, root + 4, 0, root + 12, len(images), 0]
    numbers += [value for n, image in enumerate(images) for value in (n, starts[n], len(image), 0)]
    (folder / "Index.dat").write_bytes(b"01.02" + slide_id.encode() + np.array(numbers, "<i4").tobytes())
    (folder / "Slidedat.ini").write_text(
        f"[GENERAL]\nSLIDE_ID={slide_id}\nIMAGENUMBER_X={-(-pixels.shape[1] // tile)}\n"
        f"IMAGENUMBER_Y={-(-pixels.shape[0] // tile)}\nOBJECTIVE_MAGNIFICATION=20\nCameraImageDivisionsPerSide=1\n"
        "[HIERARCHICAL]\nHIER_COUNT=1\nNONHIER_COUNT=1\nINDEXFILE=Index.dat\nHIER_0_NAME=Slide zoom level\n"
        "HIER_0_COUNT=1\nHIER_0_VAL_0_SECTION=LEVEL_0\nNONHIER_0_NAME=Other\nNONHIER_0_COUNT=1\nNONHIER_0_VAL_0=None\n"
        "[DATAFILE]\nFILE_COUNT=1\nFILE_0=Data0000.dat\n"
        f"[LEVEL_0]\nOVERLAP_X=0\nOVERLAP_Y=0\nMICROMETER_PER_PIXEL_X={mpp}\nMICROMETER_PER_PIXEL_Y={mpp}\n"
        f"IMAGE_FORMAT=JPEG\nIMAGE_FILL_COLOR_BGR=16777215\nDIGITIZER_WIDTH={tile}\nDIGITIZER_HEIGHT={tile}\n"
        "IMAGE_CONCAT_FACTOR=0\n"
    )
    return str(path)


def write_vms(path, pixels=None, *, mpp=0.5):
    """A Hamamatsu slide: a text file that names JPEGs with restart markers."""
    pixels = picture(768, 512) if pixels is None else pixels
    path, options = Path(path), [cv2.IMWRITE_JPEG_RST_INTERVAL, 8, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, 0x111111]
    for suffix, image in ("", pixels), ("_map2", reduced(pixels, 4)):
        path.with_name(f"{path.stem}{suffix}.jpg").write_bytes(cv2.imencode(".jpg", image[..., ::-1], options)[1])
    path.write_text(
        "[Virtual Microscope Specimen]\r\nNoLayers=1\r\nNoJpegColumns=1\r\nNoJpegRows=1\r\nSourceLens=20\r\n"
        f"ImageFile={path.stem}.jpg\r\nMapFile={path.stem}_map2.jpg\r\n"
        f"PhysicalWidth={round(pixels.shape[1] * mpp * 1000)}\r\n"
        f"PhysicalHeight={round(pixels.shape[0] * mpp * 1000)}\r\n"
    )
    return str(path)


def dataset(**values):
    made = Dataset()
    made.update(values)
    return made


def dicom_level(pixels, series, *, mpp=0.5, codec="ycbcr", tile=128, table="basic", places=None, fragments=1, **tags):
    """One level of a DICOM slide. `table` is basic, extended or none. `places` lists the tiles of a sparse one."""
    syntax, colours = {
        "ycbcr": (uid.JPEGBaseline8Bit, "YBR_FULL_422"),
        "rgb": (uid.JPEGBaseline8Bit, "RGB"),
        "jpeg2000": (uid.JPEG2000, "YBR_ICT"),
        "jpegls": (uid.JPEGLSLossless, "RGB"),
        "raw": (uid.ExplicitVRLittleEndian, "RGB"),
    }[codec]
    tiles, columns = tiles_of(pixels, tile), -(-pixels.shape[1] // tile)
    tiles = tiles if places is None else [tiles[place] for place in places]
    measures = dataset(PixelSpacing=[f"{side / 1000:.9f}" for side in np.broadcast_to(mpp, 2)[::-1]])
    level = dataset(
        SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
        SOPInstanceUID=uid.generate_uid(),
        SeriesInstanceUID=series,
        Modality="SM",
        PatientID="patient-7",
        ImageType=["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
        DimensionOrganizationType="TILED_FULL" if places is None else "TILED_SPARSE",
        Rows=tile,
        Columns=tile,
        NumberOfFrames=len(tiles),
        TotalPixelMatrixColumns=pixels.shape[1],
        TotalPixelMatrixRows=pixels.shape[0],
        TotalPixelMatrixFocalPlanes=1,
        SamplesPerPixel=3,
        PhotometricInterpretation=colours,
        PlanarConfiguration=0,
        BitsAllocated=8,
        BitsStored=8,
        HighBit=7,
        PixelRepresentation=0,
        OpticalPathSequence=[dataset(ObjectiveLensPower=20)],
        SharedFunctionalGroupsSequence=[dataset(PixelMeasuresSequence=[measures])],
    )
    if places is not None:
        positions = (
            dataset(ColumnPositionInTotalImagePixelMatrix=x * tile + 1, RowPositionInTotalImagePixelMatrix=y * tile + 1)
            for y, x in (divmod(place, columns) for place in places)
        )
        level.PerFrameFunctionalGroupsSequence = [dataset(PlanePositionSlideSequence=[at]) for at in positions]
    level.file_meta = FileMetaDataset(dataset(TransferSyntaxUID=syntax))
    if codec == "raw":
        level.PixelData = np.array(tiles).tobytes()
    else:
        frames = [bytes(imagecodecs.jpegls_encode(t)) if codec == "jpegls" else encode(t, codec) for t in tiles]
        if table == "extended":
            level.PixelData, level.ExtendedOffsetTable, level.ExtendedOffsetTableLengths = encaps.encapsulate_extended(
                frames
            )
        else:
            level.PixelData = encaps.encapsulate(frames, fragments, has_bot=table == "basic")
    level.update(tags)
    return level


def write_dicom_slide(folder, pixels=None, *, mpp=0.5, levels=(1, 4), **options):
    """A series in a folder: the paths of its levels. A label image is written beside them."""
    pixels = picture() if pixels is None else pixels
    Path(folder).mkdir(parents=True, exist_ok=True)
    series = f"2.25.{int(hashlib.sha1(Path(folder).name.encode()).hexdigest()[:16], 16)}"
    paths = [f"{folder}/level-{factor}.dcm" for factor in levels]
    for path, factor in zip(paths, levels, strict=True):
        level = dicom_level(reduced(pixels, factor), series, mpp=np.multiply(mpp, factor), **options)
        level.save_as(path, enforce_file_format=True)
    label = dicom_level(np.zeros((128, 128, 3), np.uint8), series, ImageType=["ORIGINAL", "PRIMARY", "LABEL", "NONE"])
    label.save_as(f"{folder}/label.dcm", enforce_file_format=True)
    return paths


def tile_range(path, number, level=0):
    """The offset and length of a tile of an SVS or OME-TIFF."""
    with tifffile.TiffFile(path) as tiff:
        page = tiff.series[0].levels[level].keyframe
        return page.dataoffsets[number], page.databytecounts[number]


def overwrite(path, offset, data):
    with open(path, "r+b") as stream:
        stream.seek(offset)
        stream.write(data)


def damage_tile(path, number, level=0):
    """Ends a tile half-way, and blanks the rest."""
    offset, length = tile_range(path, number, level)
    overwrite(path, offset + length // 2, b"\xff\xd9".ljust(length - length // 2, b"\0"))


def whole(slide, plane=None):
    """All of a plane of an open slide, or None if any of it is damaged."""
    plane = plane or slide.planes[0]
    return slide.read(plane, np.array([[0, 0, *plane.size]]))[0]


def swapped_profile():
    """An ICC profile of sRGB with the red and blue primaries exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"-XYZ").replace(b"bXYZ", b"rXYZ").replace(b"-XYZ", b"bXYZ")
