"""Well-typed programs that filter, group, sort and format records, as a model's scripts do.

In a template, `<type>` is a hole for an expression of that type. Nothing here depends on the order
of a set, or on the wording of an error, which differ between interpreters.
"""

import re

from hypothesis import strategies as st

_GRAMMAR = {
    "int": [
        *("n", "0", "1", "-3", "7", "100", "2**63", "len(rows)"),
        *("(<int> + <int>)", "(<int> - <int>)", "(<int> * <int>)", "(<int> // <int>)"),
        *("(<int> % <int>)", "(<int> & <int>)", "(<int> >> 2)", "abs(<int>)", "len(<str>)"),
        *("sum(<ints>)", "max(<ints>, default=0)", "min(<ints>)", "<ints>[<small>]", "int(<str>)"),
        *("<dict>.get(<str>, 0)", "<dict>[<str>]", "<str>.find(<str>)", "<str>.count(<str>)"),
        *("round(<float>)", "int(<float>)", "math.floor(<float>)", "len(set(<ints>))"),
        *("(<int> if <bool> else <int>)", "sum(1 for r in <rows> if r['paid'])"),
        *("next((x for x in <ints> if x > <small>), -1)", "divmod(<int>, 7)[1]"),
        *("functools.reduce(lambda a, b: a * 31 + b, <ints>, 0)", "round(<int>, -1)"),
        "(date.fromisoformat(<day>) - date(2024, 1, 1)).days",
        "date.fromisoformat(<day>).weekday()",
    ],
    "small": ["0", "1", "2", "-1", "-2", "5"],
    "float": [
        *("0.1", "2.5", "-0.0", "1e16", "2.675", "1e-7"),
        *("(<float> + <float>)", "(<float> * <int>)", "(<int> / <int>)", "(<float> % 3)"),
        *("round(<float>, <small>)", "float(<int>)", "math.sqrt(abs(<int>))", "(<float> // 2)"),
        *("math.fsum(r['price'] for r in <rows>)", "max([r['price'] for r in <rows>])"),
        *("float(statistics.median(<ints>))", "float(statistics.mean(<ints>))"),
    ],
    "bool": [
        *("True", "False"),
        *("(<int> <= <int>)", "(<str> == <str>)", "(<str> >= <str>)", "(<float> >= <int>)"),
        *("(<str> in <str>)", "(<int> in <ints>)", "(<str> in <dict>)", "(not <bool>)"),
        *("(<bool> and <bool>)", "any(x > 2 for x in <ints>)", "all(<strs>)", "(<ints> <= <ints>)"),
        *("<str>.startswith(<str>)", "<str>.isdigit()", "bool(re.search(<regex>, <str>))"),
    ],
    "day": ["'2024-02-29'", "'2023-12-31'", "'2025-06-01'"],
    "regex": [r"r'\d+'", r"r'[a-z]+'", r"r'\s*,\s*'", r"r'^\w'", r"r'(a|b)$'", r"r'(?i)AB'"],
    "str": [
        *("s", "''", "'a'", "' Ab, c '", "'12'", "'é😀ß'", "'a\\nb\\n'", '"it\'s"'),
        *("(<str> + <str>)", "<str>.upper()", "<str>.lower()", "<str>.strip()", "<str>.title()"),
        *("<str>[<small>:<small>]", "<str>[::-1]", "<str>.replace(<str>, <str>)", "str(<any>)"),
        *("<str>.join(<strs>)", "<str>.zfill(5)", "<str>.ljust(6, '.')", "<str>.center(7)"),
        *("repr(<str>)", "format(<float>, '.2f')", "format(<int>, ',')", "format(<float>, '.1%')"),
        *("format(<float>, '>10,.3g')", "'{}-{:03d}'.format(<str>, <int>)", "f'{n:+5d}|{s!r:^9}'"),
        *("('%s=%5.1f' % (<str>, <float>))", "json.dumps(<any>, sort_keys=True)"),
        *("json.dumps(<any>, indent=1, ensure_ascii=False)", "re.sub(<regex>, '_', <str>)"),
        *("<str>.partition(',')[2]", "max(<dict>, key=lambda k: len(k), default='')"),
        "(date.fromisoformat(<day>) + timedelta(days=<int> % 999)).strftime('%Y-%m-%d %a %j')",
        "str((Decimal(<int> % 9999) / 8).quantize(Decimal('0.01')))",
        "base64.b64encode(<str>.encode()).decode()",
    ],
    "ints": [
        *("xs", "[]", "[3, 1, 2, 1]", "[r['qty'] for r in rows]"),
        *("[<int>, <int>]", "(<ints> + <ints>)", "sorted(<ints>, reverse=True)", "<ints>[::2]"),
        *("<ints>[<small>:]", "[x * <int> for x in <ints> if x % 2]", "list(<dict>.values())"),
        *("sorted(set(<ints>) - set(<ints>))", "sorted({*<ints>} & {*<ints>})"),
        *("list(range(<small>, <small>, 2))", "list(map(len, <strs>))", "list(reversed(<ints>))"),
        *("list(itertools.accumulate(<ints>))", "[a - b for a, b in zip(<ints>, <ints>)]"),
        *("[r['qty'] for r in <rows>]", "list(filter(None, <ints>))"),
    ],
    "strs": [
        *("['b', 'A', '']", "[r['name'] for r in rows]"),
        *("<str>.split()", "<str>.split(',')", "<str>.splitlines()", "list(<dict>)"),
        *(
            "sorted(<strs>, key=str.lower)",
            "[str(x) for x in <ints>]",
            "list(dict.fromkeys(<strs>))",
        ),
        *("re.findall(<regex>, <str>)", "re.split(<regex>, <str>)", "<str>.rsplit(' ', 1)"),
        "[k for k, _ in Counter(<strs>).most_common(2)]",
        "[k for k, _ in itertools.groupby(<strs>)]",
    ],
    "dict": [
        *("d", "{}", "{'a': 1, 'b': 2}"),
        *("{<str>: <int>}", "{**<dict>, **<dict>}", "(<dict> | <dict>)", "dict(Counter(<strs>))"),
        *("dict(zip(<strs>, <ints>))", "{k: i for i, k in enumerate(<strs>, 1)}"),
        *("{r['name']: r['qty'] for r in <rows>}", "json.loads(json.dumps(<dict>))"),
        "dict(sorted(<dict>.items(), key=lambda kv: (-kv[1], kv[0])))",
    ],
    "rows": [
        "rows",
        *("[r for r in <rows> if r['qty'] > <int>]", "<rows>[:<small>]"),
        "sorted(<rows>, key=lambda r: (r['paid'], -r['price']))",
        "[{**r, 'qty': <int>} for r in <rows>]",
    ],
    "any": ["n", "<int>", "<float>", "<str>", "<ints>", "<strs>", "<dict>", "<rows>", "<bool>"],
    "step": [
        *("print(<any>)", "print(<any>, <any>, sep='|')", "n = <int>", "n += <int>", "s = <str>"),
        *("xs = list(<ints>)", "xs.append(<int>)", "xs.sort(key=abs)", "n, xs[0] = xs[-1], <int>"),
        *("d[<str>] = <int>", "d.update(<dict>)", "d.pop(<str>, None)", "del d[<str>]"),
        "n, *xs = <ints>",
        "for r in <rows>:\n        d[r['name']] = d.get(r['name'], 0) + r['qty']",
        "for x in list(<ints>):\n        if <bool>:\n            break\n        n += x",
        "groups = defaultdict(list)\n    for r in <rows>:\n"
        "        groups[r['paid']].append(r['name'])\n    print(dict(groups))",
        "def f(a, b=<int>, *rest):\n        return a - b + len(rest)\n    print(f(<int>, *<ints>))",
    ],
}
_HOLE = re.compile(f"<({'|'.join(_GRAMMAR)})>")
_LEAVES = {kind: [t for t in forms if not _HOLE.search(t)] for kind, forms in _GRAMMAR.items()}
_IMPORTS = {
    **{f"{name}.": f"import {name}" for name in ("base64", "functools", "itertools", "json")},
    **{f"{name}.": f"import {name}" for name in ("math", "re", "statistics")},
    **{f"{name}(": f"from collections import {name}" for name in ("Counter", "defaultdict")},
    "date.": "from datetime import date, timedelta",
    "Decimal(": "from decimal import Decimal",
}
_NAMES = ["Ann", "bob", "", "Ann Lee", "é😀", "12", 'q"\\']
_STEPS, _STEP = 3, 24
_ERRORS = "(ArithmeticError, LookupError, ValueError)"


def _expand(kind, depth, choices):
    forms = _GRAMMAR[kind] if depth else _LEAVES[kind]
    form = forms[next(choices, 0) % len(forms)]
    return _HOLE.sub(lambda hole: _expand(hole[1], depth - 1, choices), form)


def _program(steps):
    body = "".join(
        f"try:\n    {_expand('step', 4, iter(choices))}\n"
        f"except {_ERRORS} as error:\n    print(type(error).__name__)\n"
        for choices in steps
    )
    imports = "".join(f"{line}\n" for word, line in _IMPORTS.items() if word in body)
    start = "rows, n, s, xs, d = inputs['rows'], 2, 'a b', [4, -1], {'a': 3}\n"
    return f"{imports}{start}{body}print(n, repr(s), xs, d)\n"


def _case(choices):
    steps = [choices[at : at + _STEP] for at in range(0, _STEPS * _STEP, _STEP)]
    rows = [
        {
            "name": _NAMES[pick % 7],
            "qty": (0, 1, -2, 15, 2**53 + 1)[pick % 5],
            "price": (0.1, 19.99, -2.5, 1e21)[pick % 4],
            "paid": pick % 3 == 0,
        }
        for pick in choices[-5:][: choices[-6] % 6]
    ]
    return _program(steps), {"rows": rows}


# Each byte picks a form, so that shrinking the bytes towards zero gives the simplest program.
cases = st.binary(min_size=_STEPS * _STEP + 6, max_size=_STEPS * _STEP + 6).map(_case)
