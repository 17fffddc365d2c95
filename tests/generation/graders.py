import time


def moody(completion, answer):
    if answer.endswith("7"):
        time.sleep(60)
    if answer.endswith("8"):
        raise KeyError("eight")
    return completion == answer


def silent(completion, answer):
    return None
