BIN := bin/abadge-sandbox
LINT_VERSION := v2.15.0

.PHONY: build test demo lint clean

build:
	@scripts/setup build
	umask 022 && go build -ldflags '-s -w $(if $(VERSION),-X abadge-sandbox/internal/version.Version=$(VERSION))' -o $(BIN) ./cmd/abadge-sandbox

test:
	@scripts/setup test
	scripts/test ./...

demo: build
	@scripts/setup demo
	@scripts/demo $(BIN)

lint:
	@scripts/setup build
	@unformatted=$$(gofmt -l .) && test -z "$$unformatted" || { echo "gofmt would change: $$unformatted"; exit 1; }
	go run github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION) run ./...
	go vet ./...

clean:
	rm -rf bin dist

-include mk/*.mk
