package http

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"

	"abadge-sandbox/internal/broker"
	"abadge-sandbox/internal/egress"
	"abadge-sandbox/internal/egress/rule"
	"abadge-sandbox/internal/secret"
)

const bearer = "Authorization: Bearer " + standIn

func basic(text string) string { return "Basic " + base64.StdEncoding.EncodeToString([]byte(text)) }

func TestSwap(t *testing.T) {
	r := newRig(t, anyPath+"headers = ['authorization', 'X-Key']\nquery = ['key']", nothing)
	for sent, want := range map[string]string{
		standIn:                         token,
		"Bearer " + standIn:             "Bearer " + token,
		"token " + standIn:              "token " + token,
		"Token token=" + standIn:        "Token token=" + token,
		`Token token="` + standIn + `"`: `Token token="` + token + `"`,
		"Basic " + standIn:              "Basic " + token,
		basic("x:" + standIn):           basic("x:" + token),
		basic(standIn + ":"):            basic(token + ":"),
	} {
		r.raw("GET /?a=%2f+b&key="+standIn+"&other="+standIn, "Authorization: "+sent, "X-Key: "+standIn, "User-Agent: "+standIn)
		got := r.last()
		if got.Header.Get("Authorization") != want || got.Header.Get("X-Key") != token {
			t.Errorf("%s arrived as %v", sent, got.Header)
		}
		if got.URL.RawQuery != "a=%2f+b&key="+token+"&other="+standIn || got.UserAgent() != standIn {
			t.Errorf("wrong outside the listed places: %s, %s", got.URL.RawQuery, got.UserAgent())
		}
	}
	if log := fmt.Sprint(r.events); strings.Contains(log, "key=") || !strings.Contains(log, "api.test:443 GET /") {
		t.Errorf("audited %s", log)
	}
	if status(r.raw("GET /")) != "200" || r.last().Header.Get("Authorization") != "" {
		t.Error("an anonymous request did not stay one")
	}
}

func TestStandInInBodyOrPathStays(t *testing.T) {
	r := newRig(t, anyPath, func(w http.ResponseWriter, req *http.Request) {
		http.Error(w, req.URL.Path+" "+string(must(io.ReadAll(req.Body))), http.StatusBadRequest)
	})
	if got := text(r.send("POST", "/"+standIn, strings.NewReader(standIn))); got != "/"+standIn+" "+standIn+"\n" {
		t.Errorf("got %q", got)
	}
}

func TestPublicRuleSwapsNothing(t *testing.T) {
	r := newRig(t, "http = ['https://other.test/**']\npublic = ['https://*.test/**']", nothing)
	if r.raw("GET /", bearer); r.last().Header.Get("Authorization") != "Bearer "+standIn {
		t.Error("the value went to a public host")
	}
}

func TestRefusals(t *testing.T) {
	r := newRig(t, "http = ['https://api.test/ok/**', 'PUT https://api.test/*']\ndeny = ['DELETE https://api.test/**']\nquery = ['key']", nothing)
	for _, c := range [][]string{
		{"GET /secret", bearer},
		{"GET /ok/%2e%2e/secret", bearer},
		{"GET /ok/..%2fsecret", bearer},
		{"DELETE /ok", bearer},
		{"TRACE /ok", bearer},
		{"CONNECT api.test:443", bearer},
		{"OPTIONS *", bearer},
		{"GET https://other.test/ok", bearer},
		{"GET /ok", bearer, "Host: other.test"},
		{"GET /ok", bearer, "Host: api.test:8443"},
		{"POST /ok", bearer, "X-HTTP-Method-Override: DELETE"},
		{"POST /ok", bearer, "X_Original_URL: /secret"},
		{"POST /ok?_method=DELETE", bearer},
		{"GET /ok", bearer, "Upgrade: websocket", "Connection: upgrade"},
		{"GET /ok", "Upgrade: SPDY/3.1", "Connection: upgrade"},
		{"GET /ok", "Authorization: Bearer own-key"},
		{"GET /ok", bearer, "Authorization: Bearer own-key"},
		{"GET /ok", "Authorization: Bearer own-key, Bearer " + standIn},
		{"GET /ok", bearer + "x"},
		{"GET /ok", "Authorization: Bearer x" + standIn},
		{"GET /ok", "Authorization: " + basic("me:own-key")},
		{"GET /ok", "Authorization: " + basic("me:x"+standIn)},
		{"GET /ok", bearer, "X-Api-Key: own-key"},
		{"GET /ok?k%65y=own-key", bearer},
		{"GET /ok?access_token=own-key"},
	} {
		r.events = nil
		if answer := r.raw(c[0], c[1:]...); status(answer) != "403" || len(r.events) != 1 || r.events[0].Refused == "" {
			t.Errorf("%q: audited %v, answered %s", c, r.events, answer)
		}
	}
	wrongName := &tls.Config{ServerName: "other.test", InsecureSkipVerify: true}
	if _, err := tls.Dial("tcp", r.address, wrongName); err == nil {
		t.Error("another server name was accepted")
	}
	if n := len(r.requests()); n > 0 {
		t.Fatalf("%d refused requests reached the upstream", n)
	}
	if answer := r.raw("DELETE /ok", "Accept: application/json"); !strings.Contains(answer, `"message":"abadge-sandbox refused`) ||
		!strings.Contains(answer, "DELETE https://api.test/**") {
		t.Errorf("the refusal does not name the rule: %s", answer)
	}
	for sent, want := range map[string]string{"PUT /@scope%2fname": "/@scope%2fname", "GET /x/../ok//%61": "/ok/a"} {
		if r.raw(sent, bearer); r.last().RequestURI != want || r.last().Host != "api.test" {
			t.Errorf("%s arrived as %s", sent, r.last().RequestURI)
		}
	}
}

func TestNothingIsSentUnlessSafe(t *testing.T) {
	stranger := egress.Roots(false, []byte(must(egress.NewCA()).PEM()))
	for want, adjust := range map[string]func(*rig){
		"not trusted": func(r *rig) { r.Grants[0].Roots = stranger },
		"unknown authority": func(r *rig) { // another grant's trust counts too
			r.grant(anyPath)
			r.Grants[1].Roots = stranger
		},
		"valid for other.test": func(r *rig) { r.upstream.TLS.Certificates[0] = *must(r.upstreamCA.Certificate("other.test")) },
		"not be audited":       func(r *rig) { r.Audit = func(broker.Event) error { return errors.New("full") } },
		"cannot go in a header": func(r *rig) {
			r.Grants[0].Credentials[0].Value = secret.New([]byte("a\r\nX-Injected: 1"))
		},
		"refused this request: private": func(r *rig) {
			r.Dial = func(context.Context, rule.Dest, bool) (net.Conn, error) { return nil, rule.Refusal("private") }
		},
	} {
		r := newRig(t, anyPath, nothing, adjust)
		if answer := r.raw("GET /", bearer); !strings.Contains(answer, want) || len(r.requests()) > 0 {
			t.Errorf("want %q, got %s", want, answer)
		}
	}
}

func TestSeveralGrants(t *testing.T) {
	second := Credential{"second", "abadge_standin_SECOND", secret.New([]byte("second-value"))}
	for _, separate := range []bool{false, true} {
		r := newRig(t, "http = ['https://api.test/a', 'https://api.test/both']", nothing, func(r *rig) {
			r.grant("http = ['https://api.test/b', 'https://api.test/both']", second)
			r.Set.Separate = separate
		})
		if r.raw("GET /both", "Authorization: "+second.StandIn); r.last().Header.Get("Authorization") != "second-value" {
			t.Error("no swap where both grants allow")
		}
		if got := status(r.raw("GET /b", bearer)); (got == "200") != separate {
			t.Errorf("separate %v: status %s", separate, got)
		}
		if strings.Contains(r.last().Header.Get("Authorization"), token) {
			t.Error("a stand-in worked under another grant's rule")
		}
	}
}

func TestClientCertificateGoesOnlyWhereHTTPRulesAllow(t *testing.T) {
	for keys, want := range map[string]int{anyPath: 1, "public = ['https://api.test/**']": 0} {
		r := newRig(t, keys, nothing, func(r *rig) {
			r.upstream.TLS.ClientAuth = tls.RequestClientCert
			r.Grants[0].ClientCert = must(r.upstreamCA.Certificate("client"))
		})
		if r.raw("GET /"); len(r.last().TLS.PeerCertificates) != want {
			t.Errorf("%s: want %d certificates", keys, want)
		}
	}
}

func TestDroppedRequestIsNotSentAgain(t *testing.T) {
	for _, adjust := range [][]func(*rig){nil, {withHTTP2}} {
		r := newRig(t, anyPath, func(_ http.ResponseWriter, req *http.Request) {
			if req.URL.Path == "/drop" {
				panic(http.ErrAbortHandler)
			}
		}, adjust...)
		text(r.send("GET", "/warm", nil)) // a Transport replays only on a used connection
		resp := r.send("GET", "/drop", nil)
		if body := text(resp); resp.StatusCode != http.StatusBadGateway || !strings.Contains(body, "outcome is unknown") {
			t.Errorf("got %d %s", resp.StatusCode, body)
		}
		if seen := r.requests(); len(seen) != 2 || seen[0].RemoteAddr != seen[1].RemoteAddr || seen[1].ProtoMajor != 1+len(adjust) {
			t.Errorf("the upstream saw %v", seen)
		}
	}
}

func TestClosedUpstreamConnectionIsReplaced(t *testing.T) {
	r := newRig(t, anyPath, func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("Connection", "close") })
	for range 20 {
		if resp := r.send("POST", "/", strings.NewReader("x")); text(resp) != "" {
			t.Fatal(resp.Status)
		}
	}
}

func TestAnAnswerBeforeTheBodysEndClosesTheConnection(t *testing.T) {
	r := newRig(t, anyPath, func(w http.ResponseWriter, req *http.Request) {
		if req.URL.Path == "/early" {
			w.Header().Set("Connection", "close")
		} else {
			_, _ = io.Copy(io.Discard, req.Body)
		}
	})
	for path, sent := range map[string]string{"/early": "a", "/late": "ab"} {
		conn := must(tls.Dial("tcp", r.address, r.clientTLS))
		defer conn.Close()
		fmt.Fprintf(conn, "POST %s HTTP/1.1\r\nHost: api.test\r\nContent-Length: 2\r\n\r\n%s", path, sent)
		if resp := must(http.ReadResponse(bufio.NewReader(conn), nil)); resp.Close != (path == "/early") {
			t.Errorf("%s: %s, closing: %v", path, resp.Status, resp.Close)
		}
	}
}

func TestLargeChunkedUploadAfterContinue(t *testing.T) {
	for _, adjust := range [][]func(*rig){nil, {withHTTP2}} {
		r := newRig(t, anyPath, func(w http.ResponseWriter, req *http.Request) {
			fmt.Fprint(w, must(io.Copy(io.Discard, req.Body)))
		}, adjust...)
		conn := must(tls.Dial("tcp", r.address, r.clientTLS))
		defer conn.Close()
		fmt.Fprintf(conn, "PUT / HTTP/1.1\r\nHost: api.test\r\n%s\r\nExpect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n", bearer)
		answers := bufio.NewReader(conn)
		resp := must(http.ReadResponse(answers, nil))
		if resp.StatusCode != http.StatusContinue {
			t.Fatal(resp.Status)
		}
		for range 20 {
			fmt.Fprintf(conn, "100000\r\n%s\r\n", make([]byte, 1<<20))
		}
		fmt.Fprint(conn, "0\r\n\r\n")
		for resp.StatusCode == http.StatusContinue {
			resp = must(http.ReadResponse(answers, nil))
		}
		if got := text(resp); got != fmt.Sprint(20<<20) {
			t.Errorf("the upstream got %s bytes", got)
		}
	}
}

func TestWebSocketWithoutCredential(t *testing.T) {
	r := newRig(t, anyPath, func(w http.ResponseWriter, req *http.Request) {
		if req.Header.Get("Upgrade") == "" {
			return
		}
		conn, rw, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
		_, _ = io.Copy(conn, rw)
	}, withHTTP2, func(r *rig) { r.upstream.TLS.NextProtos = []string{"h2", "http/1.1"} })
	req := must(http.NewRequest(http.MethodGet, "https://api.test/", nil))
	req.Header = http.Header{"Upgrade": {"websocket"}, "Connection": {"Upgrade"}}
	socket := must(r.client.Do(req)).Body.(io.ReadWriteCloser)
	fmt.Fprintln(socket, "ping")
	if got, _ := bufio.NewReader(socket).ReadString('\n'); got != "ping\n" {
		t.Errorf("got %q", got)
	}
	if status(r.raw("GET /", bearer, "Upgrade: h2c", "Connection: upgrade")) != "200" || slices.Contains(r.last().Header["Upgrade"], "h2c") {
		t.Error("h2c was not declined")
	}
}
