"""plain_grad has no reference, so it is held against its default."""


def twice(x):
    return 2 * x


plain = tied = wrong = fatal = ragged = bad_default = hopeless = twice
conditional = targets = threads = saving = twice


def accumulate(y, x):
    y += x
