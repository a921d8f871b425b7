package aws

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"

	"abadge-sandbox/internal/broker"
	"abadge-sandbox/internal/broker/brokertest"
	"abadge-sandbox/internal/policy/protocol"
)

const region = "eu-west-1"

// A run is a broker in front of a server. Clients reach it as a proxy, which
// stands in for the sandbox's names.
type run struct {
	*brokertest.Keeper
	t       *testing.T
	server  *brokertest.AWS
	trusted *brokertest.CA
	env     map[string]string
	client  *http.Client
	later   atomic.Int64 // how far the broker's clock is ahead
	revoke  func()
}

func start(t *testing.T, c protocol.AWSConfig) *run {
	ca := brokertest.NewCA(t)
	r := &run{t: t, server: brokertest.StartAWS(t, ca), trusted: ca}
	r.Keeper = brokertest.NewKeeper(t, r.server.Addr, ca, map[string]string{"key_id": r.server.KeyID + "\n", "key_secret": r.server.Secret})
	r.TLS = func(host string) *tls.Config { return r.trusted.Client(host) }
	c.Region = region
	rules, err := c.Compile()
	brokertest.Check(t, err)
	b, err := New(rules, "builder", r.Host)
	brokertest.Check(t, err)
	b.now = func() time.Time { return time.Now().Add(time.Duration(r.later.Load())) }

	l := brokertest.Listen(t)
	r.revoke = brokertest.Accept(t, l, func(ctx context.Context, conn net.Conn) {
		if connect, err := http.ReadRequest(bufio.NewReader(conn)); err == nil {
			fmt.Fprint(conn, "HTTP/1.1 200 OK\r\n\r\n")
			b.Serve(ctx, conn, connect.RequestURI)
		}
	})
	proxy := &url.URL{Scheme: "http", Host: l.Addr().String()}
	r.env = b.Setup().Env
	r.env["AWS_CA_BUNDLE"], r.env["HTTPS_PROXY"] = r.SandboxCA.File, proxy.String()
	r.client = &http.Client{Transport: &http.Transport{Proxy: http.ProxyURL(proxy), TLSClientConfig: r.SandboxCA.Client("")}}
	return r
}

func (r *run) sh(script string) brokertest.Result {
	brokertest.Need(r.t, "/usr/bin/aws", "awscli")
	return brokertest.Shell(r.t.TempDir(), r.env, script)
}

// call signs as the sandbox would. target is "METHOD URL", and each of headers
// "Name: value", set before signing, or "!Name: value", set after.
func (r *run) call(service, target, body string, headers ...string) brokertest.Result {
	method, address, _ := strings.Cut(target, " ")
	req, err := http.NewRequest(method, address, strings.NewReader(body))
	brokertest.Check(r.t, err)
	set := func(after bool) {
		for _, header := range headers {
			header, late := strings.CutPrefix(header, "!")
			if name, value, _ := strings.Cut(header, ": "); name == "Host" {
				req.Host = value
			} else if late == after {
				req.Header.Set(name, value)
			}
		}
	}
	if strings.Contains(body, "=") && method == http.MethodPost {
		req.Header.Set("Content-Type", formType)
	}
	set(false)
	hash := req.Header.Get(hashHeader)
	if hash == "" {
		hash = hashOf([]byte(body))
	}
	creds := aws.Credentials{AccessKeyID: r.env["AWS_ACCESS_KEY_ID"], SecretAccessKey: r.env["AWS_SECRET_ACCESS_KEY"]}
	brokertest.Check(r.t, sign(req, creds, scope{region: r.env["AWS_REGION"], service: service}, hash, time.Now()))
	set(true)
	req.Body, _ = req.GetBody() // with the chunk signatures as given, which the broker does not read
	res, err := r.client.Do(req)
	if err != nil {
		return brokertest.Result{Output: err.Error()}
	}
	defer res.Body.Close()
	answer, _ := io.ReadAll(res.Body)
	return brokertest.Result{Status: res.StatusCode, Output: fmt.Sprint(res.Header, string(answer))}
}

func (r *run) wantCalls(want ...string) {
	r.t.Helper()
	if got := r.server.Calls(); !slices.Equal(got, want) {
		r.t.Errorf("the server got %q, want %q", got, want)
	}
}

func at(service string) string { return "https://" + service + "." + region + ".amazonaws.com" }

func TestCLI(t *testing.T) {
	t.Parallel()
	r := start(t, protocol.AWSConfig{Services: []string{"ec2", "iam", "lambda"}})
	r.sh(`aws ec2 describe-instances --filters 'Name=tag:a b,Values=x+y'`).Want(t, 0, "i-0123")
	r.sh(`aws iam list-users`).Want(t, 0, "Users")
	r.sh(`aws lambda get-function --function-name arn:aws:lambda:eu-west-1:1:function:f --qualifier '$LATEST'`).Want(t, 0, "function:f")
	r.wantCalls(
		"user ec2.eu-west-1.amazonaws.com eu-west-1 ec2 DescribeInstances",
		"user iam.amazonaws.com us-east-1 iam ListUsers",
		"user lambda.eu-west-1.amazonaws.com eu-west-1 lambda GET /2015-03-31/functions/arn:aws:lambda:eu-west-1:1:function:f",
	)
	r.WantEvents(t, "ec2 DescribeInstances []", "iam ListUsers []", "lambda GET /2015-03-31/functions/")
}

// Each of AWS's protocols has its own form of error.
func TestCLIShowsRefusals(t *testing.T) {
	t.Parallel()
	r := start(t, protocol.AWSConfig{Services: []string{"ec2", "sts"}})
	r.sh(`aws ec2 describe-instances --region us-west-2`).Want(t, 254, `does not allow the region "us-west-2", only eu-west-1`)
	r.sh(`aws s3api list-buckets`).Want(t, 254, `does not list the service "s3", only ec2, sts`)
	r.sh(`aws dynamodb list-tables`).Want(t, 254, `does not list the service "dynamodb"`)
	r.sh(`aws sts get-session-token`).Want(t, 254, "calls that make credentials are never allowed")
	r.wantCalls()
}

func TestS3(t *testing.T) {
	t.Parallel()
	r := start(t, protocol.AWSConfig{Services: []string{"s3"}})
	r.sh(`head -c 20000000 /dev/urandom >big
		aws s3 cp --quiet big 's3://bucket/a dir//é+(1)%.bin'
		aws s3 cp --quiet 's3://bucket/a dir//é+(1)%.bin' copy; cmp big copy`).Want(t, 0)
	r.sh(`head -c 3000000 /dev/urandom >f
		aws s3api put-object --bucket bucket --key f --body f --checksum-algorithm CRC32 --debug 2>&1 | grep -c STREAMING-UNSIGNED-PAYLOAD-TRAILER
		aws s3 cp s3://bucket/f - | cmp - f`).Want(t, 0)
	r.call("s3", "PUT "+at("bucket.s3")+"/empty", "", hashHeader+": UNSIGNED-PAYLOAD").Want(t, 200)
}

func TestSignedChunks(t *testing.T) {
	r := start(t, protocol.AWSConfig{Services: []string{"s3"}})
	chunk := func(data string) string {
		return fmt.Sprintf("%x;chunk-signature=%064d\r\n%s\r\n", len(data), 0, data)
	}
	object, data := at("bucket.s3")+"/k", strings.Repeat("0123456789", 7000)
	r.call("s3", "PUT "+object, chunk(data)+chunk("end")+chunk(""), hashHeader+": "+signedChunk).Want(t, 200)
	r.call("s3", "GET "+object, "").Want(t, 200, data+"end")
	r.call("s3", "PUT "+object, "not in chunks", hashHeader+": "+signedChunk).Want(t, 403, "not in signed chunks")
}

func TestEndpoint(t *testing.T) {
	t.Parallel()
	r := start(t, protocol.AWSConfig{Services: []string{"s3"}, Endpoint: "https://store.internal:9000/"})
	r.sh(`echo kept | aws s3 cp - 's3://bucket/a b'`).Want(t, 0)
	r.call("s3", "GET https://store.internal:9000/bucket/a%20b", "").Want(t, 200, "kept")
	r.call("s3", "POST https://store.internal:9000/", "Action=AssumeRole", hashHeader+": UNSIGNED-PAYLOAD").Want(t, 403, "make credentials")
	r.wantCalls("user store.internal:9000 eu-west-1 s3 PUT /bucket/a b", "user store.internal:9000 eu-west-1 s3 GET /bucket/a b")
}

func TestRole(t *testing.T) {
	t.Parallel()
	const policy = `{"Statement": [ {"Effect": "Allow", "Action": "ec2:Describe*", "Resource": "*"} ]}`
	r := start(t, protocol.AWSConfig{Services: []string{"ec2"}, RoleARN: brokertest.RoleARN, SessionPolicy: policy, ExternalID: "+id"})
	if r.Dials.Load() != 0 {
		t.Error("the role was assumed before it was needed")
	}
	r.call("ec2", "POST "+at("ec2"), "Action=DescribeInstances").Want(t, 200)
	r.later.Store(int64(9 * time.Minute))
	r.call("ec2", "POST "+at("ec2"), "Action=TerminateInstances").Want(t, 403, "UnauthorizedOperation")
	r.later.Store(int64(11 * time.Minute))
	r.call("ec2", "POST "+at("ec2"), "Action=DescribeInstances").Want(t, 200)
	r.call("sts", "POST "+at("sts"), "Action=GetCallerIdentity").Want(t, 403, "does not list the service")
	assume, asRole := "user sts.eu-west-1.amazonaws.com eu-west-1 sts AssumeRole", "abadge-sandbox-builder+id ec2.eu-west-1.amazonaws.com eu-west-1 ec2 "
	r.wantCalls(assume, asRole+"DescribeInstances", asRole+"TerminateInstances", assume, asRole+"DescribeInstances")

	// With no role to be had, the item's own keys are not used instead.
	r = start(t, protocol.AWSConfig{Services: []string{"ec2"}, RoleARN: brokertest.RoleARN + "-gone"})
	r.call("ec2", "POST "+at("ec2"), "Action=DescribeInstances").Want(t, 403, "cannot assume", "AccessDenied no such role for ********")
	r.wantCalls(assume)
}

func TestRefusals(t *testing.T) {
	t.Parallel()
	c := protocol.AWSConfig{Services: []string{"ec2", "s3", "sts", "iam"}}
	r := start(t, c)
	sts, iam, object := "POST "+at("sts"), "POST https://iam.amazonaws.com", "PUT "+at("b.s3")+"/k"
	for _, c := range []struct {
		want, service, target, body string
		headers                     []string
	}{
		{"make credentials", "sts", sts, "Action=AssumeRole", nil},
		{"make credentials", "sts", sts, "Action=SomethingNew", nil},
		{"make credentials", "sts", "GET " + at("sts") + "/?Action=GetFederationToken", "", nil},
		{"make credentials", "iam", iam, "Action=CreateAccessKey", nil},
		{"make credentials", "iam", iam, "%41ction=createLoginProfile", nil},
		{"make credentials", "iam", iam, "Action=CreateAccessKey", []string{"Content-Type: text/plain", hashHeader + ": UNSIGNED-PAYLOAD"}},
		{"make credentials", "s3", "GET " + at("1.s3-control") + "/v20180820/accessgrantsinstance/dataaccess", "", []string{"Host: 1.S3-CONTROL.eu-west-1.amazonaws.com"}},
		{"one Action", "sts", sts + "/?Action=GetCallerIdentity", "Action=AssumeRole", nil},
		{"one Action", "iam", iam, "Action=ListUsers&Operation=CreateAccessKey", nil},
		{"one Action", "iam", iam, "Action=ListUsers&Action+=CreateAccessKey", nil},
		{"one Action", "iam", iam, "Action=CreateAccessKey+", nil},
		{"one Action", "iam", iam, "Action=ListUsers", []string{"X-Amz-Target: IAM.CreateAccessKey"}},
		{"one Action", "iam", iam + "/service/IAM/operation/CreateAccessKey", "Action=ListUsers", nil},
		{"compressed form", "ec2", "POST " + at("ec2"), "a=b", []string{"Content-Encoding: gzip"}},
		{"malformed", "iam", iam, "Action=ListUsers&a=b;Action=CreateAccessKey", nil},
		{"not an endpoint of ec2", "ec2", "POST " + at("sts"), "Action=AssumeRole", nil},
		{"not an endpoint of ec2", "ec2", "GET " + at("ec2.execute-api"), "", nil},
		{"not an endpoint of ec2", "ec2", "GET https://ec2.eu-west-1.s3.amazonaws.com", "", nil},
		{"not an endpoint of ec2", "ec2", "GET https://ec2-192-0-2-1.eu-west-1.compute.amazonaws.com", "", nil},
		{"not an endpoint of ec2", "ec2", "GET https://ec2.us-west-2.amazonaws.com", "", nil},
		{"directory buckets", "s3", "GET " + at("b--euw1-az1--x-s3.s3express-euw1-az1") + "/?session", "", nil},
		{"must agree", "ec2", "GET " + at("ec2"), "", []string{"Host: sts.amazonaws.com"}},
		{"TRACE", "ec2", "TRACE " + at("ec2"), "", nil},
		{"upgrades", "ec2", "GET " + at("ec2"), "", []string{"Upgrade: websocket"}},
		{"mode: a presigned URL", "s3", object + "?X-Amz-Signature=1", "", nil},
		{"mode: SigV4A", "s3", object, "", []string{"!Authorization: AWS4-ECDSA-P256-SHA256 Credential=a/1/s3/aws4_request"}},
		{"mode: Signature Version 2", "s3", object, "", []string{"!Authorization: AWS a:b"}},
		{"mode: an unsigned request", "s3", object, "", []string{"!Authorization: "}},
		{"STREAMING-AWS4-HMAC-SHA256-EVENTS", "s3", object, "", []string{hashHeader + ": STREAMING-AWS4-HMAC-SHA256-EVENTS"}},
		{"not a SigV4 signature", "s3", object, "", []string{"!Authorization: AWS4-HMAC-SHA256 Credential=a"}},
	} {
		r.call(c.service, c.target, c.body, c.headers...).Want(t, 403, c.want)
	}
	for name, value := range start(t, c).env {
		if mine := r.env[name]; strings.Contains(name, "ACCESS_KEY") {
			r.env[name] = value
			r.call("sts", sts, "Action=GetCallerIdentity").Want(t, 403, "not signed with this run")
			r.env[name] = mine
		}
	}
	r.WantEvents(t, "sts AssumeRole [calls that make", "s3 PUT /k [unsupported signing mode")
	r.AuditBroken.Store(true)
	r.call("sts", sts, "Action=GetCallerIdentity").Want(t, 403, "the audit log cannot be written")
	if n := r.Dials.Load(); n != 0 {
		t.Errorf("%d connections were made", n)
	}
	r.AuditBroken.Store(false)
	r.call("sts", sts, "Action=GetCallerIdentity").Want(t, 200, "123456789012:user")
}

func TestAuditNamesWhatWasSent(t *testing.T) {
	r := start(t, protocol.AWSConfig{Services: []string{"dynamodb", "ec2", "lambda"}})
	r.call("dynamodb", "POST "+at("dynamodb"), "{}", "X-Amz-Target: DynamoDB.ListTables")
	r.call("ec2", "GET "+at("ec2")+"/?Action=DescribeRegions", "")
	r.WantEvents(t, "dynamodb DynamoDB.ListTables []", "ec2 DescribeRegions []")

	r.call("lambda", "DELETE "+at("lambda")+"/functions/f", "", "X-Amz-Target: ListFunctions")
	r.call("dynamodb", "POST "+at("dynamodb")+"/?Action=ListTables", "{}", "X-Amz-Target: DynamoDB.DeleteTable")
	r.call("ec2", "POST "+at("ec2")+"/?Action=DescribeRegions", "Action=RunInstances", "Content-Type: text/plain")
	r.WantEvents(t, "lambda DELETE /functions/f []", "dynamodb POST / []", "ec2 POST / []")
}

func TestWrongCertificate(t *testing.T) {
	for _, role := range []string{"", brokertest.RoleARN} {
		r := start(t, protocol.AWSConfig{Services: []string{"ec2"}, RoleARN: role})
		r.trusted = brokertest.NewCA(t)
		r.call("ec2", "POST "+at("ec2"), "Action=DescribeInstances").Want(t, 403, "is not trusted")
		r.wantCalls()
	}
}

func TestEchoesAreMasked(t *testing.T) {
	for _, role := range []string{"", brokertest.RoleARN} {
		r := start(t, protocol.AWSConfig{Services: []string{"lambda"}, RoleARN: role})
		got := r.call("lambda", "GET "+at("lambda")+"/echo", "")
		got.Want(t, 200, "Echo:[AWS4-HMAC-SHA256 Credential=*****", "Authorization:[AWS4-HMAC-SHA256 Credential=*****")
		for _, value := range r.server.Credentials() {
			if strings.Contains(got.Output, value) || strings.Contains(got.Output, fmt.Sprintf("% x", value)) {
				t.Errorf("the answer holds a credential: %s", got.Output)
			}
		}
		r.call("lambda", "GET "+at("lambda")+"/echo?encoding=br", "").Want(t, 403, "cannot be masked")
	}
}

func TestNothingIsSentTwice(t *testing.T) {
	r := start(t, protocol.AWSConfig{Services: []string{"lambda"}})
	for _, path := range []string{"/a", "/a", "/drop", "/a"} {
		if got := r.call("lambda", "GET "+at("lambda")+path, ""); path == "/drop" {
			got.Want(t, 502, "the outcome is unknown")
		} else {
			got.Want(t, 200)
		}
	}
	const call = "user lambda.eu-west-1.amazonaws.com eu-west-1 lambda GET "
	r.wantCalls(call+"/a", call+"/a", call+"/drop", call+"/a")
}

func TestLargeBodies(t *testing.T) {
	t.Parallel()
	r := start(t, protocol.AWSConfig{Services: []string{"lambda"}})
	done := make(chan brokertest.Result)
	for range 3 {
		go func() { done <- r.call("lambda", "PUT "+at("lambda")+"/f", strings.Repeat("x", 4*smallBody)) }()
	}
	for range 3 {
		(<-done).Want(t, 200, fmt.Sprint(4*smallBody))
	}
	x := exchange{req: &http.Request{ContentLength: maxBody + 1}}
	if _, err := x.readBody(); err == nil || !strings.Contains(err.Error(), "limited to 72 MiB") {
		t.Errorf("past the limit: %v", err)
	}
}

// An answer may stream for long, while other requests hold large bodies in turn.
func TestSentBodyIsLetGo(t *testing.T) {
	const size, standIn = 32 << 20, "stand-in"
	rules, err := protocol.AWSConfig{Region: region, Services: []string{"lambda"}}.Compile()
	brokertest.Check(t, err)
	body := make([]byte, size)
	req := httptest.NewRequest(http.MethodPut, at("lambda")+"/f", bytes.NewReader(body))
	req.Header.Set("Content-Length", fmt.Sprint(size))
	brokertest.Check(t, sign(req, aws.Credentials{AccessKeyID: standIn, SecretAccessKey: standIn}, scope{region: region, service: "lambda"}, hashOf(body), time.Now()))
	b := &Broker{rules: rules, host: broker.Host{StandIn: standIn}, large: make(chan struct{}, 1)}
	heap := func() int {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int(stats.HeapAlloc)
	}
	before := heap()
	out, _, err := (&exchange{Broker: b, req: req, dest: req.Host + ":443", name: req.Host, to: &upstream{}}).admit()
	brokertest.Check(t, err)
	sent, _ := io.CopyN(io.Discard, out.Body, size)
	if held := heap() - before; sent != size || held > size/2 {
		t.Errorf("%d bytes were sent, and %d are still held", sent, held)
	}
	runtime.KeepAlive([]*http.Request{req, out})
}

func TestRevocation(t *testing.T) {
	r := start(t, protocol.AWSConfig{Services: []string{"lambda"}})
	done := make(chan brokertest.Result)
	go func() { done <- r.call("lambda", "POST "+at("lambda")+"/hang", "") }()
	brokertest.Eventually(t, "the request has arrived", r.server.Hanging)
	r.revoke()
	if got := <-done; got.Status == http.StatusOK {
		t.Errorf("got %v", got)
	}
}

func TestHosts(t *testing.T) {
	for _, c := range []struct{ region, service, host, prefix string }{
		{"us-east-1", "s3", "my.bucket.s3.amazonaws.com", "my.bucket"},
		{region, "s3", "b.s3-fips.dualstack.eu-west-1.amazonaws.com", "b"},
		{region, "ecr", "api.ecr.eu-west-1.amazonaws.com", "api"},
		{region, "ec2", "ec2.eu-west-1.api.aws", ""},
		{region, "ses", "email.eu-west-1.amazonaws.com", ""},
		{region, "bedrock", "bedrock-runtime.eu-west-1.amazonaws.com", ""},
		{region, "es", "search-a.eu-west-1.es.amazonaws.com", "search-a.eu-west-1"},
		{"us-gov-west-1", "iam", "iam.us-gov.amazonaws.com", ""},
		{"cn-north-1", "ec2", "ec2.cn-north-1.amazonaws.com.cn", ""},
	} {
		rules, err := protocol.AWSConfig{Region: c.region, Services: []string{c.service}}.Compile()
		brokertest.Check(t, err)
		if prefix, err := checkHost(rules, c.host, scope{region: c.region, service: c.service}); err != nil || prefix != c.prefix {
			t.Errorf("%s: got %q, %v", c.host, prefix, err)
		}
	}
}

func TestCompile(t *testing.T) {
	ec2 := []string{"ec2"}
	for _, c := range []struct {
		config protocol.AWSConfig
		want   string
	}{
		{protocol.AWSConfig{Services: ec2}, "region:"},
		{protocol.AWSConfig{Region: "*", Services: ec2}, "region:"},
		{protocol.AWSConfig{Region: region}, "services:"},
		{protocol.AWSConfig{Region: region, Services: []string{"ec2", "s3:GetObject"}}, "services: entry 2"},
		{protocol.AWSConfig{Region: region, Services: []string{"s3express"}}, "directory buckets"},
		{protocol.AWSConfig{Region: region, Services: ec2, SessionPolicy: "{}"}, "role_arn: session_policy"},
		{protocol.AWSConfig{Region: region, Services: ec2, RoleARN: "report"}, "role_arn:"},
		{protocol.AWSConfig{Region: region, Services: ec2, RoleARN: brokertest.RoleARN, SessionPolicy: "policy.json"}, "session_policy:"},
		{protocol.AWSConfig{Region: region, Services: ec2, RoleARN: brokertest.RoleARN, SessionPolicy: " "}, "session_policy:"},
		{protocol.AWSConfig{Region: region, Services: ec2, Endpoint: "http://store.internal"}, "endpoint:"},
		{protocol.AWSConfig{Region: region, Services: ec2, Endpoint: "https://a:b@store.internal"}, "endpoint:"},
		{protocol.AWSConfig{Region: region, Services: ec2, Endpoint: "https://store.internal/path"}, "endpoint:"},
	} {
		if _, err := c.config.Compile(); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%v: got %v, want %s", c.config, err, c.want)
		}
	}
}
