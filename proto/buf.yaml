version: v2
lint:
  use:
    - STANDARD
  # The unary call and the stream carry the same messages on purpose.
  except:
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
breaking:
  use:
    - FILE
