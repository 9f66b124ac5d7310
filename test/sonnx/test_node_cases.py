"""onnx's own tests of single nodes, for every operator that can be imported."""

import importlib
import warnings
from fnmatch import fnmatchcase

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as cases
from support.onnx_models import in_onnxruntime

from singa import autograd, sonnx
from singa.sonnx.importers import IMPORTERS

OPERATORS = sorted([*IMPORTERS, "Constant"])
MODULES = {
    "And": "and_", "Or": "or_", "Not": "not_", "BatchNormalization": "batch_normalization",
    "GreaterOrEqual": "greater_or_equal", "LessOrEqual": "less_or_equal", "Range": "rangeop",
    "InstanceNormalization": "instance_normalization",
}  # fmt: skip

# These are refused when they are loaded, by an error that has this text.
REFUSED = {
    "cast*BFLOAT16*": "BFLOAT16",  # No tensor stores these types, and NumPy has none of them.
    "onehot_with_bfloat16_values": "BFLOAT16",
    "einsum_*_bfloat16": "BFLOAT16",
    "range_bfloat16_*": "BFLOAT16",
    "cast*FLOAT[468]E*": "FLOAT[468]E",
    "cast*INT[24]*": "INT[24]",
    "cast*STRING*": "STRING",
    "equal_string*": "STRING",
    "identity_sequence": "sequence type",  # These are not tensors.
    "identity_opt": "optional type",
    "lstm_with_peepholes": "the input P",  # Our cells are cuDNN's, as PyTorch's are.
    "gru_*": "linear_before_reset=0",
    # Resize is not among SINGA's operators. It has what Upsample had, and what exporters write.
    "resize_*cubic*": "mode=cubic",
    "resize_*antialias": "antialias=1",
    "resize_tf_crop_and_resize*": "tf_crop_and_resize",
    "resize_*half_pixel_symmetric": "half_pixel_symmetric",
    "resize_*_not_*": "keep_aspect_ratio_policy",
}
# These expect the very mask that NumPy's legacy generator draws. Its properties are checked.
RANDOM = [f"training_dropout{end}" for end in ("", "_default", "_mask", "_default_mask")]
# This one counts the cells beyond the padding in an average. Neither onnxruntime nor PyTorch does,
# so onnxruntime is the reference for it.
DISPUTED = "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def collect():
    """Importing an operator's module makes its cases. Making all of onnx's is slow."""
    state = np.random.get_state()
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        for name in OPERATORS:
            importlib.import_module(f"{cases.__name__}.{MODULES.get(name, name.lower())}")
    np.random.set_state(state)
    # An "expanded" case is the operator's definition in terms of others, not the operator.
    return [case for case in cases._NodeTestCases if "_expanded" not in case.name]


@pytest.fixture(scope="module")
def all_cases():
    return {case.name.removeprefix("test_"): case for case in collect()}


def arrays(values):
    to_array = onnx.numpy_helper.to_array
    return [to_array(each) if isinstance(each, onnx.TensorProto) else each for each in values]


def check(name, case, dev):
    if reasons := [text for pattern, text in REFUSED.items() if fnmatchcase(name, pattern)]:
        with pytest.raises(sonnx.UnsupportedError, match=reasons[0]):
            sonnx.prepare(case.model, dev)
        return
    # The mode is not the model's to choose.
    autograd.training = name.startswith("training_") or name.endswith("_training_mode")
    for inputs, outputs in case.data_sets:
        inputs, outputs = arrays(inputs), arrays(outputs)
        found = sonnx.prepare(case.model, dev).run(inputs)
        if name in RANDOM:
            (x, ratio, _), kept = inputs, found[0] != 0
            assert abs(kept.mean() - (1 - ratio)) < 0.3
            outputs = [x * kept / (1 - ratio), kept][: len(outputs)]
        elif name == DISPUTED:
            outputs = in_onnxruntime(case.model, inputs)
        for ours, due in zip(found, outputs, strict=True):
            np.testing.assert_allclose(ours, due, case.rtol, case.atol, err_msg=name, strict=True)


@pytest.mark.real_gpu  # Making the cases takes too long to do again for the simulator.
def test_the_cases(all_cases, dev):
    failures = []
    for name, case in all_cases.items():
        try:
            check(name, case, dev)
        except (Exception, pytest.fail.Exception) as error:
            failures.append(f"{name}: {error}")
    assert not failures, "\n".join(failures)


def test_every_operator_has_cases_that_run(all_cases):
    run = [
        case for name, case in all_cases.items() if not any(fnmatchcase(name, p) for p in REFUSED)
    ]
    # onnx has no case for the GRU that PyTorch writes, so test_gradients.py has one.
    assert {case.model.graph.node[0].op_type for case in run} >= set(OPERATORS) - {"GRU"}


def test_the_operators_are_those_of_singa():
    names = """Abs Acos Acosh Add And Asin Asinh Atan Atanh AveragePool BatchNormalization Cast Ceil
        Clip Concat ConstantOfShape Conv Cos Cosh DepthToSpace Div Dropout Elu Equal Erf Expand
        Flatten Floor Gather Gemm GlobalAveragePool Greater HardSigmoid Identity LeakyRelu Less Log
        MatMul Max MaxPool Mean Min Mul Neg NonZero Not OneHot Or PRelu Pad Pow Reciprocal
        ReduceMean ReduceSum Relu Reshape ScatterElements Selu Shape Sigmoid Sign Sin Sinh Slice
        Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh Tile Transpose
        Unsqueeze Upsample Where Xor"""
    assert sorted(sonnx.SingaBackend._rename_operators) == names.split()
