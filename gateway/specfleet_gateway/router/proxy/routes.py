"""The routes that the proxy passes on. They are listed, so that a new route which changes a server stays closed."""

BUNDLED_ROUTES = ("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize")
"""The bundled engine serves these too."""
POST_ROUTES = (
    *BUNDLED_ROUTES,
    "/v1/chat/completions/batch",
    "/v1/responses",
    "/v1/responses/{response_id}/cancel",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/cohere/v2/chat",
    "/invocations",
    # Pooling and scoring
    "/v1/embeddings",
    "/v2/embed",
    "/pooling",
    "/classify",
    "/score",
    "/v1/score",
    "/rerank",
    "/v1/rerank",
    "/v2/rerank",
    "/generative_scoring",
    "/v1/decisions",
    "/v1/systemone",
    # Speech
    "/v1/audio/transcriptions",
    "/v1/audio/translations",
    # Tokens in and out
    "/inference/v1/generate",
    "/v1/completions/render",
    "/v1/completions/derender",
    "/v1/chat/completions/render",
    "/v1/chat/completions/derender",
    "/v1/responses/render",
    "/v1/messages/render",
    "/cohere/v2/chat/render",
)
GET_ROUTES = (
    "/v1/responses/{response_id}",
    "/inference/v1/render_fingerprint",
    "/tokenizer_info",
    "/version",
    "/openapi.json",
    "/docs",
)
WEBSOCKET_ROUTE = "/v1/realtime"
