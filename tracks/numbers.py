"""SQL that turns a column into numbers, whichever marks it uses for decimals and thousands."""

from ..errors import WayfoldError
from .database import Relation, identifier, one_row

_GROUPED = r"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+"


def is_text(rows: Relation, column: str) -> bool:
    return str(rows.types[rows.columns.index(column)]).startswith(("VARCHAR", "ENUM"))


def number_sql(
    sample: Relation, column: str, source: str, *, comma_is_decimal: bool = False
) -> str:
    """An expression that is NULL where the value is no number."""
    value = identifier(column)
    if not is_text(sample, column):
        return f"try_cast({value} AS DOUBLE)"
    text = f"{value}::VARCHAR"
    as_it_is = f"try_cast({text} AS DOUBLE)"
    # Spaces and apostrophes only ever group digits. U+2212 is the typographer's minus.
    text = f"translate({text}, chr(8722) || ' ''' || chr(160) || chr(8239) || chr(8217), '-')"
    commas, points = _GROUPED.format(mark=","), _GROUPED.format(mark=".")
    is_plain, decimal_commas, decimal_points, doubtful = one_row(
        sample,
        f"""count({value}) = count({as_it_is}),
            count(*) FILTER (regexp_full_match({text}, '[-+]?[\\d.]*,\\d+([eE][-+]?\\d+)?')
                AND NOT regexp_full_match({text}, '{commas}')),
            count(*) FILTER (regexp_full_match({text}, '[-+]?[\\d,]*\\.\\d+')),
            min({text}) FILTER (regexp_full_match({text}, '[-+]?[1-9]\\d{{0,2}},\\d{{3}}'))""",
    )
    if doubtful and not (decimal_commas or decimal_points or comma_is_decimal):
        raise WayfoldError(
            f"In {source}, {column} has values such as {doubtful}, whose comma could mark "
            "decimals or thousands. Save the file with decimal points and no thousands marks."
        )
    if decimal_commas > decimal_points or (doubtful and not decimal_points):
        grouped, plain = f"{points}(,\\d+)?", f"replace(replace({text}, '.', ''), ',', '.')"
    else:
        grouped, plain = f"{commas}(\\.\\d+)?", f"replace({text}, ',', '')"
    tidy = f"if(regexp_full_match({text}, '{grouped}'), {plain}, replace({text}, ',', '.'))"
    return f"coalesce({as_it_is if is_plain else 'NULL'}, try_cast({tidy} AS DOUBLE))"
