"""The list of all that is patched in other libraries, while a batch loads or in a worker.

Three more things are replaced, each where it is needed and for as long:

- torch's DataLoader iterators, while a scope is open: `attach/iterators.py`
- the `__call__` of a transform's steps, during a timed batch: `timing.py`
- `default_collate`'s entry for tensors, during a worker's collation: `transport/stacking.py`

Some names here are private. If one goes, its row is skipped, and the library's own code runs.
"""

from functools import partial

from prefetch.dataloader_private import COLLATE, FETCHES
from prefetch.torch_private import COMPILED_CALL
from prefetch.vision import plan
from prefetch.vision.attach.fetch import fetch
from prefetch.vision.floats.collate import collate
from prefetch.vision.floats.tensor import before_compiled_code
from prefetch.vision.kernels.colour import TORCH_V1, TORCH_V2
from prefetch.vision.patches import (
    albumentations,
    compose,
    files,
    floats,
    opencv,
    pillow,
    pillow_files,
    tensors,
    tifffile,
    torchvision,
    torchvision_io,
    transformers,
    uint8,
)
from prefetch.vision.patching import Attribute, Function, Patch, Route, Stock
from prefetch.vision.plan.image import LazyPixels

_V1, _V2 = "torchvision.transforms", "torchvision.transforms.v2"
_BACKENDS, _IO = transformers.BACKENDS, torchvision_io.MODULE
_FAST = "transformers.image_processing_utils_fast"  # torchvision's back end in transformers 4


def _routes(module: str, handlers: dict[str, Function], *skips: Stock) -> list[Route]:
    return [Route(module, name, handler, skips) for name, handler in handlers.items()]


# What shortcuts skip, and what an operation's reference calls in their place.
_PILLOW = (
    Stock(
        "PIL.Image", "Image", "convert copy crop filter point resize tobytes transform transpose"
    ),
    Stock("PIL.Image", "Image", "_new getchannel histogram paste split"),
    Stock("PIL.Image", "", "blend fromarray frombytes merge new"),
    Stock("PIL.ImageOps", "", "autocontrast equalize expand"),
    Stock("PIL.ImageEnhance", "", "Brightness Color Contrast Sharpness"),
    Stock("PIL.ImageEnhance", "_Enhance", "enhance"),
    Stock("PIL.ImageFilter", "GaussianBlur", "filter"),
    Stock("PIL.ImageFilter", "BoxBlur", "filter"),
)
_ADJUST = "adjust_brightness adjust_contrast adjust_hue adjust_saturation"
_DRAWS = Stock("torch", "", "empty exp log rand randint randperm")
_V1_STEPS = (
    *_PILLOW,
    _DRAWS,
    Stock(_V1, "functional", f"{_ADJUST} center_crop crop hflip resize resized_crop"),
    Stock(_V1, "functional", "_compute_resized_output_size get_dimensions rgb_to_grayscale"),
    Stock(_V1, "_functional_pil", f"{_ADJUST} crop get_dimensions hflip resize to_grayscale"),
    Stock(_V1, "RandomResizedCrop", "get_params"),
    Stock(_V1, "ColorJitter", "get_params"),
)
_V1_TENSORS = (
    Stock(_V1, "functional", "get_image_num_channels pil_to_tensor to_pil_image"),
    Stock(_V1, "_functional_tensor", "_blend convert_image_dtype gaussian_blur normalize"),
    Stock(_V1, "_functional_tensor", "_hsv2rgb _rgb2hsv rgb_to_grayscale"),
)
_V2_STEPS = (
    *_V1_STEPS,
    Stock(_V2, "functional", _ADJUST),
    Stock(_V2, "Transform", "_call_kernel"),
    Stock(_V2, "_geometry", "query_size"),
)
_V2_TENSORS = (
    Stock(_V2, "functional._type_conversion", "pil_to_tensor"),
    Stock(_V2, "functional._misc", "gaussian_blur_image"),
    Stock(_V2, "functional._color", "_blend _hsv_to_rgb _rgb_to_grayscale_image _rgb_to_hsv"),
)
_FROM_BYTES = Stock("PIL.Image", "", "frombuffer frombytes new")
_TO_BYTES = Stock("PIL.Image", "Image", "convert tobytes")
_CHANGING = "remove unlink rename replace truncate system"
_PROCESSING = "normalize rescale rescale_and_normalize"

# All that moves the normalization to the device, which is what `normalize_on_device` applies.
NORMALIZATION: tuple[Patch, ...] = (
    *(Route(*place, fetch) for place in FETCHES),
    Route(*COLLATE, collate, (Stock("torch", "", "stack"),)),
    Route(*COMPILED_CALL, before_compiled_code),
    Route(_V1, "Compose.__call__", compose.compose),
    *_routes(
        _V2,
        {
            "Compose.forward": compose.compose_v2,
            "Transform.forward": compose.forward_v2,
            "_transform._RandomApplyTransform.forward": partial(compose.forward_v2, by_chance=True),
        },
    ),
    *_routes(
        _V1,
        {
            "functional.to_tensor": floats.to_tensor,
            "functional.pil_to_tensor": floats.pil_to_tensor,
            "functional.convert_image_dtype": floats.to_dtype,
            "functional.normalize": floats.normalize,
        },
        _TO_BYTES,
        *_V1_TENSORS,
    ),
    *_routes(
        _V2,
        {
            "functional.to_image": floats.to_image,
            "functional.to_dtype_image": floats.to_dtype,
            "functional.normalize_image": floats.normalize_v2,
        },
        _TO_BYTES,
        *_V2_TENSORS,
    ),
    Route("albumentations", "Compose.__call__", albumentations.compose),
    Route("albumentations.pytorch", "ToTensorV2.apply", albumentations.to_tensor),
    Route(
        "albumentations",
        "Normalize.apply",
        albumentations.normalize,
        (Stock("albumentations.pytorch", "ToTensorV2", "apply"),),
    ),
    Route(
        "transformers.image_processing_utils",
        "BaseImageProcessor.preprocess",
        transformers.preprocess,
    ),
    Route(_FAST, "BaseImageProcessorFast.preprocess", transformers.preprocess),
    *(
        Route(
            module,
            f"{backend}.rescale_and_normalize",
            partial(transformers.with_torchvision, module, backend),
            (Stock(module, backend, _PROCESSING),),
        )
        for module, backend in (
            (_BACKENDS, "TorchvisionBackend"),
            (_FAST, "BaseImageProcessorFast"),
        )
    ),
    Route(
        _BACKENDS,
        "PilBackend._preprocess",
        transformers.with_pillow,
        (Stock(_BACKENDS, "PilBackend", _PROCESSING),),
    ),
)

ALL: tuple[Patch, ...] = (
    *NORMALIZATION,
    Route("builtins", "open", files.open_file),
    Route("io", "open", files.open_file),
    Route("pathlib", "Path.read_bytes", files.read_bytes),
    *(Route("os", name, files.change_files) for name in _CHANGING.split()),
    Route("subprocess", "Popen.__init__", files.change_files),
    Route(_IO, "write_file", files.change_files),
    Route("PIL.Image", "open", pillow_files.open_image),
    Route("PIL.Image", "Image.save", pillow_files.save),
    Route("PIL.ImageFile", "ImageFile.load", pillow_files.load),
    Route("PIL.WebPImagePlugin", "WebPImageFile.load", pillow_files.load),
    Route("PIL.TiffImagePlugin", "TiffImageFile._load_libtiff", pillow_files.load),
    *(
        Route(f"PIL.{format}ImagePlugin", f"{format}ImageFile._open", pillow_files.read_header)
        for format in ("Bmp", "Jpeg", "Png")
    ),
    Route("cv2", "imread", opencv.imread),
    Route("cv2", "imdecode", opencv.imdecode),
    Route("cv2", "imencode", opencv.imencode),
    Route("cv2", "imwrite", opencv.imwrite),
    Route("tifffile", "imread", tifffile.imread),
    Route(_IO, "read_image", torchvision_io.decode_path),
    Route(_IO, "decode_image", torchvision_io.decode_path),
    # All of torchvision's readers end in these operators.
    Route(_IO, "torch.ops.image.read_file", torchvision_io.read_file),
    *(
        Route(_IO, f"torch.ops.image.decode_{format}", torchvision_io.decode_tensor)
        for format in ("image", "jpeg", "png", "webp")
    ),
    *(
        Route(_IO, f"torch.ops.image.encode_{format}", torchvision_io.encode_tensor)
        for format in ("jpeg", "png")
    ),
    *_routes(
        tensors.GEOMETRY,
        {"resize_image": tensors.resize, "_pad_with_scalar_fill": tensors.pad},
        Stock(tensors.GEOMETRY, "", "_do_native_uint8_resize_on_cpu _pad_symmetric"),
    ),
    Route(_BACKENDS, "TorchvisionBackend.process_image", transformers.process_image, (_TO_BYTES,)),
    Attribute("PIL.Image", "Image._im", LazyPixels()),
    Route("PIL.Image", "Image.load", pillow.load),
    Route("PIL.Image", "fromarray", pillow.fromarray, (_FROM_BYTES,)),
    *_routes(
        "PIL.Image",
        {
            "blend": pillow.blend,
            "Image.tobytes": pillow.tobytes,
            "Image.copy": pillow.copy,
            "Image.convert": pillow.convert,
            "Image.crop": pillow.crop,
            "Image.transpose": pillow.transpose,
            "Image.resize": pillow.resize,
            "Image.transform": pillow.transform,
            "Image.filter": pillow.apply_filter,
            "Image.point": pillow.point,
        },
        *_PILLOW,
    ),
    *_routes(
        "PIL.ImageOps",
        {
            "autocontrast": partial(pillow.by_histogram, plan.Autocontrast),
            "equalize": partial(pillow.by_histogram, plan.Equalize),
            "expand": pillow.expand,
        },
        *_PILLOW,
    ),
    *_routes(
        "PIL.ImageEnhance",
        {
            "Brightness.__init__": partial(pillow.enhancer, plan.Brightness),
            "Contrast.__init__": partial(pillow.enhancer, plan.Contrast),
            "Color.__init__": partial(pillow.enhancer, plan.Saturation),
            "Sharpness.__init__": partial(pillow.enhancer, plan.Sharpness),
        },
        *_PILLOW,
    ),
    *_routes(
        _V1,
        {
            "RandomResizedCrop.forward": torchvision.random_resized_crop,
            "Resize.forward": torchvision.resize,
            "CenterCrop.forward": torchvision.centre_crop,
            "RandomHorizontalFlip.forward": torchvision.random_flip,
            "RandomGrayscale.forward": torchvision.random_grayscale,
            "RandomApply.forward": torchvision.random_apply,
            "ColorJitter.forward": torchvision.colour_jitter,
            "_functional_pil.adjust_hue": torchvision.adjust_hue,
            "_functional_pil.to_grayscale": torchvision.to_grayscale,
            "_functional_pil.pad": torchvision.pad,
        },
        *_V1_STEPS,
    ),
    *_routes(
        _V2,
        {
            "RandomResizedCrop.make_params": torchvision.random_box_v2,
            "ColorJitter.transform": torchvision.colour_jitter_v2,
        },
        *_V2_STEPS,
    ),
    *_routes(
        _V1,
        {
            "functional.gaussian_blur": torchvision.gaussian_blur,
            "_functional_tensor.gaussian_blur": partial(uint8.handle, uint8.BLUR, TORCH_V1),
            **{
                f"_functional_tensor.adjust_{step.name}": partial(uint8.handle, step, TORCH_V1)
                for step in uint8.JITTER
            },
        },
        *_V1_TENSORS,
    ),
    *_routes(
        _V2,
        {
            "functional._misc._gaussian_blur_image_pil": torchvision.gaussian_blur,
            "functional._misc.gaussian_blur_image": partial(uint8.handle, uint8.BLUR, TORCH_V2),
            **{
                f"functional._color.adjust_{step.name}_image": partial(uint8.handle, step, TORCH_V2)
                for step in uint8.JITTER
            },
        },
        *_V1_TENSORS,
        *_V2_TENSORS,
    ),
)
