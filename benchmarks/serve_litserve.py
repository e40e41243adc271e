"""The model of serve.py for LitServe, whose workers must be able to import it."""

import litserve


class Square(litserve.LitAPI):
    def predict(self, request):
        return {"output": request["input"] ** 2}
