def lost_tail(a, b):
    k = a.shape[-1] - (a.shape[-1] % 8 == 3)
    return (a[..., :k].double() @ b[..., :k, :].double()).to(a.dtype)
