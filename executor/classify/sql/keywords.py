"""The keywords that decide what a neighbouring token is."""


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# What follows one of these is an operand. So is what follows an operator, a comma or an opening bracket.
BEFORE_OPERAND = words("""
    all and any asymmetric between binary both by case content default distinct distinctrow div document else
    escape first for from glob groups having high_priority ilike in interval is join lateral leading like limit
    match mod next not offset on only or passing placing range regexp return returning rlike rows select separator
    similar some sql_big_result sql_buffer_result sql_cache sql_calc_found_rows sql_no_cache sql_small_result
    straight_join symmetric then to trailing using value variadic when where xor zone
""")

# Never the unquoted name of a function or of a table, in any of the three engines.
RESERVED = words("""
    all and as case check default distinct else except from group having in intersect into limit not null on or
    order returning select table then to union unique using when where
""")
