"""What a case may choose from: activations, layouts and families of inputs."""

ACTIVATIONS = ("relu", "gelu", "gelu_tanh")
LAYOUTS = ("nn", "nt", "tn", "tt")
TRANSPOSES = ("flag", "view", "copy")
# In the order of `Family` in numerics/csrc/generate.h.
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
