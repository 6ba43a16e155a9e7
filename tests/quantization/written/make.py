"""Has each quantising library write a small random model of ours, and read it back: make.py NAME ...

A folder gets what the library wrote, and the logits of what it read back. The libraries are no dependencies.
They were installed with --no-deps: auto-gptq 0.7.1, autoawq 0.2.9, compressed-tensors 0.21.0 (0.11.0 for
act-order, which it has since dropped), GPTQModel 7.7.0 and transformers 5.27.1.
"""

import json
import shutil
import sys
import tempfile
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from torch import nn

from redraft import LLM
from redraft.checkpoint.model_loader import published_shapes
from redraft.models.families import family_of

HERE = Path(__file__).parent
GOLDEN = HERE.parents[1] / "golden" / "llada_moe"
CONFIG = json.loads((GOLDEN / "config.json").read_text()) | {
    "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
    "moe_layer_freq": [0, 1], "dense_intermediate_size": 256, "expert_intermediate_size": 32,
    "num_experts": 4, "num_experts_per_tok": 2, "tie_word_embeddings": True,
}  # fmt: skip
IDS = list(range(3, 23))


def random_model():
    """q, k and v differ in size, so that their scales do."""
    torch.manual_seed(0)
    family, tensors = family_of(CONFIG), {}
    for name, shape in published_shapes(family.configure(CONFIG), family.names).items():
        size = 0.4 if "k_proj" in name else 0.05 if "v_proj" in name else 0.15
        tensors[name] = (torch.randn(shape) * size + (len(shape) == 1)).half()
    return tensors


def inside(package, module):
    """One module, without the rest of its package, which needs an older transformers."""
    sys.modules.setdefault(package, module_from_spec(find_spec(package)))
    return import_module(f"{package}.{module}")


def linear_of(weight):
    module = nn.Linear(*weight.shape[::-1], bias=False)
    module.weight.data = weight
    return module


def activation_order(name, inputs, group):
    """Matrices that share an input share an order."""
    shared = name.rpartition(".")[0] + str("down" in name or "o_proj" in name)
    generator = torch.Generator().manual_seed(sum(shared.encode()))
    return (torch.randperm(inputs, generator=generator) // group).int()


def auto_gptq(bits, group_size, sym, desc_act=False, version_2=False):
    def write(name, weight):
        (outputs, inputs), size = weight.shape, group_size if group_size > 0 else weight.shape[1]
        groups = activation_order(name, inputs, size) if desc_act else (torch.arange(inputs) // size).int()
        scales, zeros, rounded = [], [], weight.float()
        for group in range(groups.max() + 1):
            quantizer = inside("auto_gptq", "quantization.quantizer").Quantizer()
            quantizer.configure(bits, perchannel=True, sym=sym)
            quantizer.find_params(rounded[:, groups == group], weight=True)
            quantizer.scale = quantizer.scale.half().float()
            rounded[:, groups == group] = quantizer.quantize(rounded[:, groups == group])
            scales.append(quantizer.scale), zeros.append(quantizer.zero)
        layers = inside("auto_gptq", "nn_modules.qlinear.qlinear_cuda")
        layer = layers.QuantLinear(bits, group_size, inputs, outputs, True, weight_dtype=torch.float32)
        layer.pack(linear_of(rounded), torch.cat(scales, 1), torch.cat(zeros, 1), groups)
        layer.autogptq_cuda_available = False
        read_back, stored = layer(torch.eye(inputs)).T, layer.half().state_dict()
        if version_2:
            stored["qzeros"] = gptqmodel_version_2(stored["qzeros"], bits)
        return stored, read_back

    settings = {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": group_size,
        "sym": sym,
        "desc_act": desc_act,
    }
    return write, settings | ({"checkpoint_format": "gptq_v2"} if version_2 else {})


def gptqmodel_version_2(zeros, bits):
    convert = import_module("gptqmodel.utils.model").convert_gptq_v1_to_v2_format_module
    layer = import_module("gptqmodel.nn_modules.qlinear.torch").TorchLinear(
        bits=bits, group_size=32, sym=False, desc_act=False, in_features=32, out_features=32
    )
    layer.qzeros = zeros.clone()
    convert(layer, bits, torch.int32)
    return layer.qzeros


def auto_awq():
    def write(name, weight):
        quantizer = inside("awq", "quantize.quantizer").AwqQuantizer
        settings = SimpleNamespace(w_bit=4, group_size=32, zero_point=True)
        rounded, scales, zeros = quantizer.pseudo_quantize_tensor(settings, weight)
        gemm = inside("awq", "modules.linear.gemm")
        layer = gemm.WQLinear_GEMM.from_linear(
            linear_of(rounded), 4, 32, False, scales.T.contiguous(), zeros.T
        )
        return layer.state_dict(), gemm.dequantize_gemm(
            layer.qweight, layer.qzeros, layer.scales.float(), 4, 32
        ).T

    return write, {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}


def transformers_fp8(block):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(modules_to_not_convert=["o_proj"], activation_scheme="static")
    config.weight_block_size = block
    quantizer = SimpleNamespace(quantization_config=config)

    def write(name, weight):
        if "o_proj" in name:
            return {"weight": weight}, weight
        stored = {key[2:]: each for key, each in Fp8Quantize(quantizer).convert({"m.weight": weight}).items()}
        read_back = Fp8Dequantize(quantizer)._dequantize_one(*stored.values(), torch.float32)
        return stored | {"input_scale": torch.tensor(0.1)}, read_back

    return write, config.to_dict()


def compressed(layout, activations=None, **weights):
    import compressed_tensors as library
    from compressed_tensors import quantization

    args = quantization.QuantizationArgs(**weights)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=args, input_activations=activations)
    ignore = ["lm_head", r"re:.*mlp\.gate$", r"re:.*layers\.1\.self_attn\.k_proj"]
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, format=layout, ignore=ignore)
    compressor = library.BaseCompressor.get_value_from_registry(layout)

    def write(name, weight):
        if "layers.1.self_attn.k_proj" in name:
            return {"weight": weight}, weight
        weight, (outputs, inputs), state = weight.float(), weight.shape, {}
        height, width = args.block_structure or (1, args.group_size or inputs)
        height = outputs if args.strategy == "tensor" else height
        groups = activation_order(name, inputs, width) if args.actorder else torch.arange(inputs) // width
        blocks = [[rows[:, groups == each] for each in groups.unique()] for rows in weight.split(height)]
        low, high = (
            torch.tensor([[end(each) for each in row] for row in blocks]) for end in (torch.min, torch.max)
        )
        if args.strategy == "tensor":
            low, high = low[0], high[0]
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = quantization.utils.generate_gparam(weight.min(), weight.max())
        scale, zero = quantization.utils.calculate_qparams(low, high, args, state.get("weight_global_scale"))
        if args.actorder:
            stored = compressor().compress_weight(weight, scale, args, zero, groups)
            stored |= {"weight_scale": scale, "weight_g_idx": groups}
            return stored, compressor().decompress_weight(dict(stored), args)
        state |= {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        stored = compressor.compress(state | ({"input_scale": torch.ones(1)} if activations else {}), scheme)
        return stored, compressor.decompress(stored, scheme)["weight"]

    return write, config.model_dump(mode="json") | {"quantization_status": "compressed"}


PACKED, GROUPS = "pack-quantized", {"strategy": "group", "group_size": 32}
WRITERS = {
    "gptq-4-g64": lambda: auto_gptq(4, 64, sym=True),
    "gptq-4-g32-act-order": lambda: auto_gptq(4, 32, sym=False, desc_act=True),
    "gptq-4-g128-v2": lambda: auto_gptq(4, 128, sym=False, version_2=True),
    "gptq-8-by-row": lambda: auto_gptq(8, -1, sym=False),
    "awq": auto_awq,
    "fp8-blocks": lambda: transformers_fp8((32, 32)),
    "fp8-by-tensor": lambda: transformers_fp8(None),
    "compressed-w4a16-asymmetric": lambda: compressed(PACKED, num_bits=4, symmetric=False, **GROUPS),
    "compressed-w4a16-act-order": lambda: compressed(PACKED, num_bits=4, actorder="group", **GROUPS),
    "compressed-w8a16": lambda: compressed(PACKED, num_bits=8, **GROUPS),
    "compressed-w8a8": lambda: compressed("int-quantized", {"num_bits": 8}, num_bits=8, strategy="channel"),
    "compressed-fp8-by-row": lambda: compressed("float-quantized", type="float", strategy="channel"),
    "compressed-fp8-blocks": lambda: compressed(
        "float-quantized", type="float", strategy="block", block_structure=[128, 128]
    ),
    "compressed-nvfp4": lambda: compressed(
        "nvfp4-pack-quantized", type="float", num_bits=4, strategy="tensor_group", group_size=16,
        scale_dtype=torch.float8_e4m3fn,
    ),
}  # fmt: skip


def save(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    save_file(
        {name: each.contiguous().clone() for name, each in tensors.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(config) + "\n")


@torch.no_grad()
def make(name):
    write, settings = WRITERS[name]()
    stored, read_back = random_model(), random_model()
    for key in [key for key in stored if key.endswith("_proj.weight")]:
        module = key.removesuffix(".weight")
        tensors, read_back[key] = write(module, stored.pop(key))
        stored |= {f"{module}.{kind}": tensor for kind, tensor in tensors.items()}
    save(HERE / name, stored, CONFIG | {"quantization_config": settings})
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(GOLDEN, folder, dirs_exist_ok=True)
        save(Path(folder), read_back, CONFIG)
        logits = LLM(folder, dtype="float32", fused=False).logits(IDS)
    save_file({"input_ids": torch.tensor(IDS), "logits": logits}, HERE / name / "expected.safetensors")


if __name__ == "__main__":
    for each in sys.argv[1:]:
        make(each)
