"""Whether a GraphQL request only reads."""

from graphql import GraphQLError, parse
from graphql.language import FragmentDefinitionNode, OperationDefinitionNode, OperationType

_MAX_TOKENS = 50_000


def only_queries(document: object) -> bool:
    """Every operation counts, whichever `operationName` picks."""
    if not isinstance(document, str):
        return False
    try:
        definitions = parse(document, no_location=True, max_tokens=_MAX_TOKENS).definitions
    except (GraphQLError, RecursionError):
        return False
    return all(
        isinstance(node, FragmentDefinitionNode)
        or (isinstance(node, OperationDefinitionNode) and node.operation is OperationType.QUERY)
        for node in definitions
    )


def is_read(message: object) -> bool:
    """For a JSON body: one request or a batch. A stored query could be anything."""
    batch = message if isinstance(message, list) else [message]
    return bool(batch) and all(
        isinstance(one, dict)
        and one.keys() <= {"query", "variables", "operationName", "extensions"}
        and "persistedQuery" not in str(one.get("extensions"))
        and only_queries(one.get("query"))
        for one in batch
    )
