"""All that knows PyTorch. It is imported while `torch` itself still is, so it imports none of it.

| Module | Job |
|---|---|
| `groups` | Follows the process groups as they come and go |
| `hooks` | Sees their ops through `register_pre_hook`, where PyTorch has it |
| `dispatcher` | Sees them through the dispatcher, where it does not |
| `ops` | What each of PyTorch's ops is in collscope's terms |
| `steps` | Counts the optimizer's steps |
| `ending` | Keeps the exception that ends the process |
"""
