"""Prints a large C program of state machines and arithmetic: nothing like the C++ templates that clang trains on."""

import random

rng = random.Random(1)
FIELDS = ["s->a", "s->b", "s->v[i & 15]", "x", "y", "(int)s->d", "s->next->a"]


def expression(depth: int) -> str:
    if depth == 0:
        return rng.choice([*FIELDS, str(rng.randrange(1, 999))])
    return f"({expression(depth - 1)} {rng.choice('+-*&|^<')} {expression(rng.randrange(depth))})"


def statement(depth: int, function: int) -> str:
    def inner() -> str:
        return statement(depth - 1, function)

    match rng.randrange(6) if depth else 5:
        case 0:
            return f"if ({expression(2)}) {{ {inner()} }} else {{ {inner()} }}"
        case 1:
            return f"for (int i = 0; i < y; i++) {{ {inner()} s->d += x * 0.5; }}"
        case 2:
            return f"switch ({expression(1)}) {{ {' '.join(f'case {n}: {inner()} break;' for n in range(5))} }}"
        case 3 if function:
            return f"y += f{rng.randrange(function)}(s->next, {expression(1)}, y);"
        case _:
            return f"{rng.choice(FIELDS[:5])} = {expression(3)};"


print("struct state { int a; short b; unsigned v[16]; double d; struct state *next; };")
for number in range(80):
    body = "\n  ".join(statement(3, number) for _ in range(6))
    print(f"int f{number}(struct state *s, int x, int y) {{\n  int i = x;\n  {body}\n  return x + y;\n}}")
