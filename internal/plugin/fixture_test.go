package plugin

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"abadge-sandbox/internal/plugin/plugintest"
	"abadge-sandbox/internal/policy/upstream"
	"abadge-sandbox/internal/secret"
)

const firstToken = "tok-first-8Hq2Lx5Vn7Rw"

var errWithdrawn = errors.New("the item is withdrawn")

// fixture is a Client, its upstream and its item.
type fixture struct {
	*Client
	t        *testing.T
	upstream *plugintest.Server
	web      *httptest.Server // nil over stdio

	starts, stops atomic.Int32
	kill          atomic.Pointer[func()] // ends the latest process

	mu   sync.Mutex
	item map[string]string // nil if withdrawn
}

func newFixture(t *testing.T, transport, version string, adjust ...func(*upstream.PluginSettings, *Host)) *fixture {
	f := &fixture{t: t, upstream: plugintest.NewServer(version), item: map[string]string{"value": firstToken}}
	settings := upstream.PluginSettings{Command: []string{"server"}, Grant: "grant", Tools: []string{"*"}}
	host := Host{Transport: &http.Transport{}, Start: f.start, Refreshing: new(sync.Mutex)}
	if transport != "stdio" {
		f.web = f.upstream.Listen(t, transport == "h2")
		settings = upstream.PluginSettings{URL: f.web.URL, Item: "item", Tools: []string{"*"}}
		host.Transport = f.web.Client().Transport.(*http.Transport)
	}
	for _, change := range adjust {
		change(&settings, &host)
	}
	if err := settings.Check(); err != nil {
		t.Fatal(err)
	}
	f.Client = New("p", settings, host)
	t.Cleanup(f.Close)
	return f
}

// each runs a test on the named transports, in both eras of the protocol.
func each(t *testing.T, transports string, test func(*testing.T, *fixture)) {
	for transport := range strings.FieldsSeq(transports) {
		for _, version := range []string{plugintest.Handshake, plugintest.Stateless} {
			t.Run(transport+"/"+version, func(t *testing.T) { test(t, newFixture(t, transport, version)) })
		}
	}
}

func (f *fixture) start(context.Context) (Process, error) {
	return f.startWith(func(in io.ReadCloser, out io.WriteCloser) {
		_ = f.upstream.Run(f.t.Context(), &sdk.IOTransport{Reader: in, Writer: out})
	}), nil
}

func (f *fixture) startWith(main func(io.ReadCloser, io.WriteCloser)) Process {
	f.starts.Add(1)
	inR, inW := io.Pipe()
	outR, outW := io.Pipe()
	kill := func() { inR.Close(); outW.Close() }
	f.kill.Store(&kill)
	go func() {
		main(inR, outW)
		kill()
	}()
	return Process{Stdin: inW, Stdout: outR, Stop: func() { f.stops.Add(1); kill() }}
}

func (f *fixture) setItem(item map[string]string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.item = item
}

func (f *fixture) fetch(context.Context) (secret.Fields, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.item == nil {
		return nil, errWithdrawn
	}
	fields := secret.Fields{}
	for name, value := range f.item {
		fields[name] = secret.New([]byte(value))
	}
	return fields, nil
}

// listed waits for a fresh listing, however slow the machine.
func (f *fixture) listed() (offer Offer, err error) {
	err = f.withTools(f.t.Context(), f.fetch, func(_ context.Context, _ lease, o Offer) (bool, error) {
		offer = o
		return false, nil
	})
	return offer, err
}

// plan returns a call of a tool as it is listed now.
func (f *fixture) plan(tool, arguments string) Call {
	f.t.Helper()
	offer, err := f.listed()
	found, ok := offer.find(offeredName("p", tool))
	if !ok {
		f.t.Fatalf("%s is not offered: %v, %v", tool, offer.Omitted, err)
	}
	f.upstream.Requests()
	return Call{Tool: found.Name, Fingerprint: found.Fingerprint, Arguments: json.RawMessage(arguments), Commit: func() error { return nil }}
}

// succeeds makes a call and returns its result as JSON.
func (f *fixture) succeeds(call Call) string {
	f.t.Helper()
	result, err := f.Call(f.t.Context(), f.fetch, call)
	if err != nil {
		f.t.Fatalf("%s: %v", call.Tool, err)
	}
	return string(result.JSON)
}

// fails makes a call whose error must have the text, and must be
// ErrOutcomeUnknown exactly if unknown is set.
func (f *fixture) fails(call Call, unknown bool, text string) {
	f.t.Helper()
	result, err := f.Call(f.t.Context(), f.fetch, call)
	if err == nil || errors.Is(err, ErrOutcomeUnknown) != unknown || !strings.Contains(err.Error(), text) {
		f.t.Fatalf("%s: got %.200s, %v; want unknown=%v, %q", call.Tool, result.JSON, err, unknown, text)
	}
	if strings.Contains(err.Error(), firstToken) {
		f.t.Fatalf("the error holds the value: %v", err)
	}
}

// onCalls intercepts tools/call alone.
func (f *fixture) onCalls(intercept plugintest.Interceptor) {
	f.upstream.Intercept(func(w http.ResponseWriter, r plugintest.Request, serve func(http.ResponseWriter)) {
		if r.Method == "tools/call" {
			intercept(w, r, serve)
		} else {
			serve(w)
		}
	})
}

// arrived checks how many calls have come over HTTP since the last look.
func (f *fixture) arrived(want int) {
	f.t.Helper()
	if got := plugintest.Count(f.upstream.Requests(), "tools/call"); got != want {
		f.t.Fatalf("the call arrived %d times, want %d", got, want)
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}
