"""The small factors between units in which sites may record one quantity. Larger ones need no list to be noticed."""

import re

POUNDS, INCHES = 2.205, 2.54
BODY_CELSIUS = 37.0


def _named(words: str) -> re.Pattern[str]:
    return re.compile(rf"(.*[\W_])?({words})([\W_\d].*)?")


_TEMPERATURE = _named("(body)?(temp|temperature|temperatur)|fever")
_UNITLESS = _named("age|years?|rate|pulse|count|number|score")  # or it has the same unit everywhere
_FACTORS = {
    _named("hb|hgb|ha?emoglobin"): (1.611, 6.206),  # g/dL and g/L against mmol/L
    _named("mchc"): (1.611,),
    _named("ca|calcium"): (2.0, 4.008),  # mEq/L and mg/dL against mmol/L
    _named("magnesium"): (2.0, 2.431),
    _named("phos|phosphate|phosphorus|po4"): (3.097,),
    _named("urea|bun"): (2.14, 2.801, 6.006),  # urea against its nitrogen; either in mg/dL against mmol/L
    _named("iron|tibc"): (5.585,),  # µg/dL against µmol/L
    _named("(hb)?a1c"): (6.0, 7.5),  # mmol/mol against per cent, which is no constant
    _named("pa?c?o2|bp|sbp|dbp|pressure"): (6.895, 7.501),  # psi and mmHg against kPa
    _named("distance|speed|mileage"): (1.609, 3.281, 3.6),  # miles, feet, and km/h against m/s
    _named("height|altitude|elevation|depth|length"): (3.281, INCHES),
    _named("energy|calories"): (4.184,),
}


def is_temperature(column: str) -> bool:
    """Whether the column's name says that it holds a temperature."""
    return bool(_TEMPERATURE.fullmatch(column))


def factors_of(column: str, smaller: float) -> tuple[float, ...]:
    """By how much this column would be larger in another unit, where its usual value is `smaller` in one.

    A column whose name says nothing may hold pounds or inches, or the body's temperature.
    """
    if is_temperature(column):
        return (1.8 + 32 / max(smaller, 1),)
    known = [factor for name, factors in _FACTORS.items() if name.fullmatch(column) for factor in factors]
    if known:
        return tuple(known)
    return () if _UNITLESS.fullmatch(column) else (POUNDS, INCHES)
