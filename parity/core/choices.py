"""What a case may choose from: activations, layouts and families of inputs."""

ACTIVATIONS = ("relu", "gelu", "gelu_tanh")
LAYOUTS = ("nn", "nt", "tn", "tt")
TRANSPOSES = ("flag", "view", "copy")
FAMILIES = (
    "normal",
    "uniform",
    "positive",
    "integers",
    "cancelling",
    "wide",
    "outliers",
    "subnormal",
    "huge",
    "nonfinite",
)
# With those that are mostly zero, in the order of `Family` in numerics/csrc/generate.h.
ALL_FAMILIES = (*FAMILIES, "single", "zeros")
