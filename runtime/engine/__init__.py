"""The engine: the child process that runs one model for many requests.

`main` reads a `Load` from the `pipe`, and `loading` builds the model. From then on `loop` takes a
`Job` to its tokens like this:

1. On a worker thread, `preprocess` validates and tokenizes the job into a `Sequence`.
2. On the main thread, `scheduling` admits it to a slot that holds its longest prefix in `cache`,
   and then batches it with other sequences, with draft tokens from `speculation`.
3. `sampling` chooses each token, which goes back to the server as a `Piece`.

Tokenizing, `embedding` and `reranking` need no scheduler, and are answered on the worker threads.
"""
