def get_assert(output, context):
    return context["vars"]["want"] in output


def graded(output, context):
    short = len(output) <= context["config"]["limit"]
    return {"pass": short, "score": 1.0 if short else 0.0, "reason": f"length {len(output)}"}


def share_of_digits(output, context):
    return sum(c.isdigit() for c in output) / len(output)
