"""How each family of models marks its thoughts and tool calls.

An engine chooses the format from the chat template and holds grammars to it. The HTTP front end parses replies by it.
"""
