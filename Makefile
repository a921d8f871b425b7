BIN := bin/abadge-sandbox
AS_ROOT := $(if $(filter 0,$(shell id -u)),,-exec 'sudo --preserve-env')
LINT_VERSION := v2.15.0

.PHONY: build test race demo lint bench soak fuzz clean

build:
	@scripts/setup build
	umask 022 && go build -ldflags '-s -w $(if $(VERSION),-X abadge-sandbox/internal/version.Version=$(VERSION))' -o $(BIN) ./cmd/abadge-sandbox

test:
	@scripts/setup test
	scripts/test ./...

# The race detector slows every sandbox down, so it gets the tests in which most happens at once.
race:
	@scripts/setup test
	RACE=1 scripts/test ./internal/...
	RACE=1 scripts/test ./test/integration -run 'Soak|Revocation|Queue|CallID|MaxUses|Background|Mounts|Plugin|Brokered' -patience=2m

bench: build
	@scripts/setup test && scripts/setup bench
	ABADGE_SANDBOX_BIN=$(CURDIR)/$(BIN) go test $(AS_ROOT) ./test/integration -timeout=30m -run '^$$' -bench '$(or $(BENCH),.)' -benchtime=1x

soak: build
	@scripts/setup test
	ABADGE_SANDBOX_BIN=$(CURDIR)/$(BIN) go test $(AS_ROOT) ./test/integration -timeout=30m -count=1 -v -run Soak -soak.calls=10000 -soak.kills=500

fuzz:
	scripts/fuzz $(FUZZTIME)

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
