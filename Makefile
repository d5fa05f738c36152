export CGO_ENABLED = 0
GOBUILD = go build -trimpath -ldflags '-s -w'

.PHONY: build stock
build:
	$(GOBUILD) -o bin/ ./cmd/...

stock:
	$(GOBUILD) -o build/cni/ tool
