package brokertest

import (
	"bytes"
	"cmp"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"html"
	"io"
	"log"
	"maps"
	"net/http"
	"net/http/httputil"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// RoleARN is the one role of an AWS server.
const RoleARN = "arn:aws:iam::123456789012:role/report"

// An AWS answers a few calls of EC2, STS, IAM, Lambda and S3. It checks
// signatures with code of its own, shared with neither the broker nor the SDK.
type AWS struct {
	Addr, KeyID, Secret string

	hanging atomic.Int32
	mu      sync.Mutex
	keys    map[string]awsKey
	calls   []string
	objects map[string][]byte
}

type awsKey struct{ secret, token, name, policy string }

// StartAWS starts a server that has a certificate from ca for every name.
func StartAWS(t testing.TB, ca *CA) *AWS {
	l := Listen(t)
	a := &AWS{Addr: l.Addr().String(), KeyID: "AKIA" + rand.Text()[:16], Secret: rand.Text() + "/+" + rand.Text()[:12], objects: map[string][]byte{}}
	a.keys = map[string]awsKey{a.KeyID: {secret: a.Secret, name: "user"}}
	server := &http.Server{Handler: a, ErrorLog: log.New(io.Discard, "", 0)}
	go func() { _ = server.Serve(tls.NewListener(l, ca.Server())) }()
	t.Cleanup(func() { server.Close() })
	return a
}

// Calls lists what has arrived, as "signer host region service operation".
func (a *AWS) Calls() []string {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Clone(a.calls)
}

// Hanging reports whether a client waits at a path that ends in /hang, which never answers.
func (a *AWS) Hanging() bool { return a.hanging.Load() > 0 }

// Credentials returns every key id, secret and token that the server accepts.
func (a *AWS) Credentials() (all []string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for id, key := range a.keys {
		all = append(all, id, key.secret, cmp.Or(key.token, id))
	}
	return all
}

func (a *AWS) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		return
	}
	if path.Base(r.URL.Path) == "hang" {
		a.hanging.Add(1)
		defer a.hanging.Add(-1)
		<-r.Context().Done()
		return
	}
	key, scope, err := a.verify(r, body)
	if err != nil {
		a.record("rejected: " + err.Error())
		awsError(w, "SignatureDoesNotMatch", err.Error())
		return
	}
	form, _ := url.ParseQuery(string(body))
	operation := cmp.Or(form.Get("Action"), r.Method+" "+r.URL.Path)
	a.record(strings.Join([]string{key.name, r.Host, scope[1], scope[2], operation}, " "))

	a.mu.Lock()
	defer a.mu.Unlock()
	switch {
	case r.URL.Path == "/drop":
		panic(http.ErrAbortHandler)
	case r.URL.Path == "/echo":
		w.Header().Set("Content-Encoding", r.URL.Query().Get("encoding"))
		w.Header().Set("Echo", r.Header.Get("Authorization"))
		fmt.Fprintf(w, "%v %s % x", r.Header, key.secret, key.token)
	case !allows(key.policy, scope[2]+":"+operation):
		fmt.Fprint(statusWriter(w, http.StatusForbidden), "<Response><Errors><Error><Code>UnauthorizedOperation</Code></Error></Errors></Response>")
	case scope[2] == "s3":
		a.s3(w, r, body)
	case scope[2] == "lambda":
		fmt.Fprintf(w, `{"Configuration": {"FunctionName": %q, "CodeSize": %d}}`, path.Base(r.URL.Path), len(body))
	case operation == "AssumeRole" && form.Get("RoleArn") != RoleARN:
		awsError(w, "AccessDenied", "no such role for "+a.KeyID)
	case operation == "AssumeRole":
		id, made := "ASIA"+rand.Text()[:16], awsKey{rand.Text(), rand.Text() + "+/=", form.Get("RoleSessionName") + form.Get("ExternalId"), form.Get("Policy")}
		a.keys[id] = made
		length, _ := time.ParseDuration(form.Get("DurationSeconds") + "s")
		fmt.Fprintf(w, `<AssumeRoleResponse xmlns="https://sts.amazonaws.com/doc/2011-06-15/"><AssumeRoleResult><Credentials>
			<AccessKeyId>%s</AccessKeyId><SecretAccessKey>%s</SecretAccessKey><SessionToken>%s</SessionToken>
			<Expiration>%s</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>`,
			id, made.secret, made.token, time.Now().Add(length).UTC().Format(time.RFC3339))
	case scope[2] == "ec2":
		fmt.Fprint(w, "<Response><reservationSet><item><instancesSet><item><instanceId>i-0123</instanceId></item></instancesSet></item></reservationSet></Response>")
	case form.Has("Action"):
		fmt.Fprintf(w, "<R><%[1]sResult><Arn>arn:aws:iam::123456789012:%s</Arn><Users/></%[1]sResult></R>", operation, key.name)
	}
}

func (a *AWS) record(call string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.calls = append(a.calls, call)
}

func statusWriter(w http.ResponseWriter, status int) io.Writer {
	w.WriteHeader(status)
	return w
}

func awsError(w http.ResponseWriter, code, message string) {
	fmt.Fprintf(statusWriter(w, http.StatusForbidden), "<ErrorResponse><Error><Code>%s</Code><Message>%s</Message></Error></ErrorResponse>", code, html.EscapeString(message))
}

// allows applies the actions of a session policy.
func allows(policy, action string) bool {
	var p struct {
		Statement []struct {
			Effect string
			Action json.RawMessage // one pattern, or a list
		}
	}
	_ = json.Unmarshal([]byte(policy), &p)
	matched := map[string]bool{}
	for _, s := range p.Statement {
		for pattern := range strings.SplitSeq(string(s.Action), `"`) {
			ok, _ := path.Match(pattern, action)
			matched[s.Effect] = matched[s.Effect] || ok
		}
	}
	return policy == "" || matched["Allow"] && !matched["Deny"]
}

func (a *AWS) s3(w http.ResponseWriter, r *http.Request, body []byte) {
	name, query := r.URL.Path, r.URL.Query()
	if bucket, _, ok := strings.Cut(r.Host, ".s3."); ok {
		name = "/" + bucket + name
	}
	w.Header().Set("ETag", `"tag"`)
	switch {
	case query.Has("uploads"):
		fmt.Fprint(w, "<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>")
	case r.Method == http.MethodPut:
		if strings.HasPrefix(r.Header.Get("X-Amz-Content-Sha256"), "STREAMING-") {
			body, _ = io.ReadAll(httputil.NewChunkedReader(bytes.NewReader(body)))
		}
		a.objects[name+query.Get("partNumber")] = body
	case r.Method == http.MethodPost:
		for n := 1; a.objects[fmt.Sprint(name, n)] != nil; n++ {
			a.objects[name] = append(a.objects[name], a.objects[fmt.Sprint(name, n)]...)
		}
		fmt.Fprint(w, "<CompleteMultipartUploadResult><ETag>tag</ETag></CompleteMultipartUploadResult>")
	case a.objects[name] == nil:
		http.NotFound(w, r)
	default:
		http.ServeContent(w, r, "", time.Now(), bytes.NewReader(a.objects[name]))
	}
}

// verify returns the key that signed r, and the day, region and service.
func (a *AWS) verify(r *http.Request, body []byte) (awsKey, []string, error) {
	auth := regexp.MustCompile(`^AWS4-HMAC-SHA256 Credential=(\w+)/([^,]+), ?SignedHeaders=([^,]+), ?Signature=(\w+)$`).FindStringSubmatch(r.Header.Get("Authorization"))
	if auth == nil {
		return awsKey{}, nil, errors.New("no signature")
	}
	a.mu.Lock()
	key, known := a.keys[auth[1]]
	a.mu.Unlock()
	if !known || key.token != r.Header.Get("X-Amz-Security-Token") {
		return key, nil, errors.New("unknown key or token")
	}
	scope, signed := strings.Split(auth[2], "/"), strings.Split(auth[3], ";")
	for name := range r.Header {
		if name = strings.ToLower(name); strings.HasPrefix(name, "x-amz-") && !slices.Contains(signed, name) {
			return key, nil, errors.New(name + " is not signed")
		}
	}
	payload := fmt.Sprintf("%x", sha256.Sum256(body))
	if claimed := r.Header.Get("X-Amz-Content-Sha256"); strings.Contains(claimed, "-PAYLOAD") {
		payload = claimed
	}
	escape := func(s string) string { return strings.ReplaceAll(url.QueryEscape(s), "+", "%20") }
	uri, _, _ := strings.Cut(r.RequestURI, "?")
	if scope[2] == "s3" {
		uri = r.URL.Path
	}
	var pairs []string
	for _, name := range slices.Sorted(maps.Keys(r.URL.Query())) {
		pairs = append(pairs, escape(name)+"="+escape(r.URL.Query().Get(name)))
	}
	canonical := r.Method + "\n" + strings.ReplaceAll(escape(uri), "%2F", "/") + "\n" + strings.Join(pairs, "&") + "\n"
	r.Header.Set("Host", r.Host)
	for _, name := range signed {
		canonical += name + ":" + strings.Join(strings.Fields(r.Header.Get(name)), " ") + "\n"
	}
	canonical += "\n" + auth[3] + "\n" + payload
	sign := func(kind, text string) string {
		sum := []byte("AWS4" + key.secret)
		for _, part := range append(scope[:4:4], kind+"\n"+r.Header.Get("X-Amz-Date")+"\n"+auth[2]+"\n"+text) {
			h := hmac.New(sha256.New, sum)
			h.Write([]byte(part))
			sum = h.Sum(nil)
		}
		return fmt.Sprintf("%x", sum)
	}
	previous := sign("AWS4-HMAC-SHA256", fmt.Sprintf("%x", sha256.Sum256([]byte(canonical))))
	if previous != auth[4] {
		return key, nil, errors.New("wrong signature for " + canonical)
	}
	for size := 1; size > 0 && payload == "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"; body = body[size+2:] {
		var line []byte
		var claimed string
		line, body, _ = bytes.Cut(body, []byte("\r\n"))
		if _, err := fmt.Sscanf(string(line), "%x;chunk-signature=%s", &size, &claimed); err != nil {
			return key, nil, err
		}
		previous = sign("AWS4-HMAC-SHA256-PAYLOAD", fmt.Sprintf("%s\n%x\n%x", previous, sha256.Sum256(nil), sha256.Sum256(body[:size])))
		if previous != claimed {
			return key, nil, errors.New("wrong signature for a chunk")
		}
	}
	return key, scope, nil
}
