package plugin

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"abadge-sandbox/internal/plugin/plugintest"
	"abadge-sandbox/internal/policy/upstream"
)

func TestCall(t *testing.T) {
	each(t, "h1 h2 stdio", func(t *testing.T, f *fixture) {
		f.upstream.Tool("routed", `{"type":"object","properties":{"region":{"type":"string","x-mcp-header":"Region"}}}`, nil)
		echo := f.plan("echo", `{"id": 12345678901234567890,`+"\n"+`"s":"a\nb"}`)
		equal(t, "result", f.succeeds(echo), `{"content":[{"type":"text","text":"{\"id\":12345678901234567890,\"s\":\"a\\nb\"}"}]}`)
		equal(t, "version", strings.HasSuffix(t.Name(), f.current.version), true)
		equal(t, "routed", f.succeeds(f.plan("routed", `{"region":"süd\r\nX: y"}`)), `{"content":[{"type":"text","text":"ok"}]}`)

		var callers sync.WaitGroup
		for i := range 20 {
			callers.Go(func() {
				call := echo
				call.Arguments = fmt.Appendf(nil, `{"n":%d}`, i)
				if got, err := f.Call(t.Context(), f.fetch, call); err != nil || !strings.Contains(string(got.JSON), fmt.Sprintf(":%d}", i)) {
					t.Errorf("call %d: %s, %v", i, got.JSON, err)
				}
			})
		}
		callers.Wait()
		equal(t, "calls", f.upstream.Calls("echo"), 21)
		equal(t, "at most one process", f.starts.Load() <= 1, true)
	})
}

func TestCredentialIsFetchedForEveryCall(t *testing.T) {
	each(t, "h1", func(t *testing.T, f *fixture) {
		echo := f.plan("echo", `{}`)
		sessionOf := func(token string) string {
			f.succeeds(echo)
			requests := f.upstream.Requests()
			for _, r := range requests {
				equal(t, r.Method, r.Header.Get("Authorization"), "Bearer "+token)
			}
			return requests[len(requests)-1].Header.Get("Mcp-Session-Id")
		}
		first := sessionOf(firstToken)
		equal(t, "session", sessionOf(firstToken), first)
		f.setItem(map[string]string{"value": "\ufeffsecond\r\n"})
		if second := sessionOf("second"); second == first && first != "" {
			t.Error("another account inherited the session")
		}

		f.setItem(nil)
		f.fails(echo, false, errWithdrawn.Error())
		for _, bad := range []string{"", " \n", "a\r\nX-Injected: 1"} {
			f.setItem(map[string]string{"value": bad})
			f.fails(echo, false, "not one line of text")
		}
		f.Close()
		equal(t, "requests with no credential", len(f.upstream.Requests()), 0)
	})
	each(t, "stdio", func(t *testing.T, f *fixture) {
		echo := f.plan("echo", `{}`)
		f.setItem(map[string]string{"value": "second"})
		f.succeeds(echo)
		equal(t, "starts and stops", [2]int32{f.starts.Load(), f.stops.Load()}, [2]int32{2, 1})
		f.setItem(nil)
		f.fails(echo, false, errWithdrawn.Error())
		equal(t, "starts and stops", [2]int32{f.starts.Load(), f.stops.Load()}, [2]int32{2, 2})
	})
}

func TestUncommittedCallIsNotSent(t *testing.T) {
	f := newFixture(t, "h1", plugintest.Stateless)
	echo := f.plan("echo", `{}`)
	echo.Commit = func() error { return errors.New("the disk is full") }
	f.fails(echo, false, "the disk is full")
	f.arrived(0)
}

func TestNamedHeader(t *testing.T) {
	f := newFixture(t, "h1", plugintest.Stateless, func(s *upstream.PluginSettings, _ *Host) { s.Header = "X-Api-Key" })
	f.succeeds(f.plan("echo", `{}`))
	header := f.upstream.Requests()[1].Header
	equal(t, "headers", header.Get("X-Api-Key")+"|"+header.Get("Authorization"), firstToken+"|")
}

func TestUntrustedUpstreamGetsNothing(t *testing.T) {
	f := newFixture(t, "h1", plugintest.Stateless, func(_ *upstream.PluginSettings, h *Host) { h.Transport = &http.Transport{} })
	f.fails(Call{Tool: "echo"}, false, "certificate is not trusted")
	equal(t, "requests", len(f.upstream.Requests()), 0)
}

func TestFailedCallIsNotRepeated(t *testing.T) {
	var strays atomic.Int32
	stray := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { strays.Add(1) }))
	defer stray.Close()
	answer := func(status int, kind, body string) func(http.ResponseWriter) {
		return func(w http.ResponseWriter) {
			w.Header().Set("Location", stray.URL)
			w.Header().Set("Content-Type", kind)
			w.WriteHeader(status)
			fmt.Fprint(w, body)
		}
	}
	const asJSON, head = "application/json", `{"jsonrpc":"2.0","id":1,`
	each(t, "h1 h2", func(t *testing.T, f *fixture) {
		echo := f.plan("echo", `{}`)
		for want, fail := range map[string]func(http.ResponseWriter){
			"dropped the connection": func(http.ResponseWriter) { panic(http.ErrAbortHandler) },
			"HTTP 500":               answer(500, asJSON, head+`"error":{"code":-32602,"message":"x"}}`),
			"HTTP 503":               answer(503, "text/plain", firstToken),
			"HTTP 429":               answer(429, "text/plain", firstToken),
			"HTTP 307":               answer(307, "text/plain", ""),
			"cut short":              answer(200, "text/event-stream", ": nothing\n\n"),
			"malformed":              answer(200, firstToken, ""),
			"result is malformed":    answer(200, asJSON, head+`"result":null}`),
			"over 8 MiB":             answer(200, asJSON, head+`"result":"`+strings.Repeat("x", 9<<20)+`"}`),
			"-32603: bad *****":      answer(200, asJSON, head+`"error":{"code":-32603,"message":"bad `+firstToken+`"}}`),
			"asked for more input":   answer(200, asJSON, head+`"result":{"resultType":"input_required","requestState":"again"}}`),
		} {
			before := f.upstream.Calls("echo")
			f.onCalls(func(w http.ResponseWriter, _ plugintest.Request, serve func(http.ResponseWriter)) {
				serve(httptest.NewRecorder())
				fail(w)
			})
			f.fails(echo, true, want)
			f.arrived(1)
			equal(t, want, f.upstream.Calls("echo"), before+1)
		}
		f.upstream.Intercept(nil)
		f.succeeds(echo)
		equal(t, "redirects followed", strays.Load(), 0)
	})
}

func TestCallThatWasNotTakenIsSentOnceMore(t *testing.T) {
	each(t, "h1 h2", func(t *testing.T, f *fixture) {
		echo := f.plan("echo", `{}`)
		refuse := func(status int, times int32) {
			var seen atomic.Int32
			f.onCalls(func(w http.ResponseWriter, _ plugintest.Request, serve func(http.ResponseWriter)) {
				if seen.Add(1) > times {
					serve(w)
				} else {
					w.WriteHeader(status)
				}
			})
		}
		refuse(401, 1)
		f.succeeds(echo)
		f.arrived(2)
		refuse(401, 9)
		f.fails(echo, false, "HTTP 401")
		f.arrived(2)

		refuse(404, 1)
		if !f.current.stateful {
			f.fails(echo, true, "HTTP 404") // there is no session that could have ended
			f.arrived(1)
			return
		}
		f.succeeds(echo)
		f.arrived(2)
		refuse(404, 9)
		f.fails(echo, false, "ended the session")
		f.arrived(2)

		f.upstream.Intercept(nil)
		f.succeeds(echo)
		f.upstream.ForgetSessions()
		f.succeeds(echo)
		equal(t, "calls", f.upstream.Calls("echo"), 4)
	})
}

// The call was taken; only the attempt to resume its stream is refused.
func TestRefusedResumptionIsNotARefusedCall(t *testing.T) {
	for _, status := range []int{401, 404} {
		f := newFixture(t, "h1", plugintest.Handshake)
		echo := f.plan("echo", `{}`)
		f.upstream.Intercept(func(w http.ResponseWriter, r plugintest.Request, serve func(http.ResponseWriter)) {
			switch r.Method {
			case "tools/call":
				w.Header().Set("Content-Type", "text/event-stream")
				fmt.Fprint(w, "id: 1\nretry: 1\n\n")
			case http.MethodGet:
				w.WriteHeader(status)
			default:
				serve(w)
			}
		})
		f.fails(echo, true, "cut short")
		requests := f.upstream.Requests()
		equal(t, "calls and resumptions", [2]int{plugintest.Count(requests, "tools/call"), plugintest.Count(requests, "GET")}, [2]int{1, 1})
	}
}

// waiting starts a call of "wait" and returns once it has arrived.
func (f *fixture) waiting(ctx context.Context) (unknown func()) {
	call, done := f.plan("wait", `{}`), make(chan error)
	go func() {
		_, err := f.Call(ctx, f.fetch, call)
		done <- err
	}()
	<-f.upstream.Waiting
	return func() {
		f.t.Helper()
		if err := <-done; !errors.Is(err, ErrOutcomeUnknown) {
			f.t.Fatalf("got %v, want an unknown outcome", err)
		}
	}
}

func TestCancelAndClose(t *testing.T) {
	each(t, "h1 h2 stdio", func(t *testing.T, f *fixture) {
		ctx, cancel := context.WithCancel(t.Context())
		unknown := f.waiting(ctx)
		echo := f.plan("echo", `{}`)
		f.succeeds(echo) // a slow call holds up no other
		cancel()
		unknown()
		<-f.upstream.Cancelled
		f.succeeds(echo)

		unknown = f.waiting(t.Context())
		f.Close()
		unknown()
		f.fails(echo, false, "withdrawn")
		equal(t, "calls", f.upstream.Calls("wait"), 2)
		equal(t, "processes left", f.starts.Load()-f.stops.Load(), 0)
	})
}

func TestProcessThatDies(t *testing.T) {
	each(t, "stdio", func(t *testing.T, f *fixture) {
		echo := f.plan("echo", `{}`)
		unknown := f.waiting(t.Context())
		(*f.kill.Load())()
		unknown()
		f.succeeds(echo)
		(*f.kill.Load())() // while idle
		f.succeeds(echo)
		equal(t, "wait, echo and starts", [3]int{f.upstream.Calls("wait"), f.upstream.Calls("echo"), int(f.starts.Load())}, [3]int{1, 2, 3})
	})
}

func TestOddProcesses(t *testing.T) {
	with := func(main func(*fixture, io.ReadCloser, io.WriteCloser)) *fixture {
		var f *fixture
		f = newFixture(t, "stdio", plugintest.Handshake, func(_ *upstream.PluginSettings, h *Host) {
			h.Start = func(context.Context) (Process, error) {
				return f.startWith(func(in io.ReadCloser, out io.WriteCloser) { main(f, in, out) }), nil
			}
		})
		return f
	}
	strict := with(func(f *fixture, in io.ReadCloser, out io.WriteCloser) {
		fmt.Fprint(out, "Listening on stdio\r\n")
		if first, _ := bufio.NewReader(in).ReadString('\n'); strings.Contains(first, `"initialize"`) {
			_ = f.upstream.Run(t.Context(), &sdk.IOTransport{Reader: io.NopCloser(io.MultiReader(strings.NewReader(first), in)), Writer: out})
		}
	})
	strict.succeeds(strict.plan("echo", `{}`))

	endless := with(func(_ *fixture, in io.ReadCloser, out io.WriteCloser) {
		go io.Copy(io.Discard, in) //nolint:errcheck // it ends with the pipe
		for chunk, err := make([]byte, 1<<16), error(nil); err == nil; {
			_, err = out.Write(chunk)
		}
	})
	endless.fails(Call{Tool: "echo"}, false, "over 8 MiB")

	deaf := with(func(*fixture, io.ReadCloser, io.WriteCloser) { <-t.Context().Done() })
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	if _, err := deaf.Call(ctx, deaf.fetch, Call{Tool: "echo"}); !errors.Is(err, errTimeout) {
		t.Errorf("a process that does not read: %v", err)
	}
}

func TestSlowListingIsNotWaitedFor(t *testing.T) {
	f := newFixture(t, "h1", plugintest.Stateless)
	gate := make(chan struct{})
	f.upstream.Intercept(func(w http.ResponseWriter, r plugintest.Request, serve func(http.ResponseWriter)) {
		if r.Method == "tools/list" {
			<-gate
		}
		serve(w)
	})
	settle := func() {
		f.Client.mu.Lock()
		running := f.listing.running
		f.Client.mu.Unlock()
		gate <- struct{}{}
		<-running
	}
	for range 3 {
		if _, err := f.Offer(f.fetch); !errors.Is(err, ErrStarting) {
			t.Fatalf("before the first answer: %v", err)
		}
	}
	settle()
	f.upstream.Tool("new", "", nil)
	offer, _ := f.Offer(f.fetch)
	equal(t, "tools while the second listing hangs", len(offer.Tools), 2)
	settle()
	offer, _ = f.LastOffer(f.fetch)
	equal(t, "tools after it", len(offer.Tools), 3)
	equal(t, "listings", plugintest.Count(f.upstream.Requests(), "tools/list"), 2)
}
