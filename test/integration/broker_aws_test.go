package integration

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"

	"abadge-sandbox/internal/broker/brokertest"
)

// awsHost returns a host whose daemon reaches the server by every name, through
// a proxy, and has keys of its own in its environment that it must not use.
func awsHost(t *testing.T) (h *host, server *brokertest.AWS, caFile string) {
	needProgram(t, "aws")
	h, ca, proxy := anyHost(t), brokertest.NewCA(t), brokertest.Listen(t)
	server = brokertest.StartAWS(t, ca)
	brokertest.Accept(t, proxy, func(ctx context.Context, conn net.Conn) {
		upstream, err := net.Dial("tcp", server.Addr)
		if err != nil {
			return
		}
		defer upstream.Close()
		defer context.AfterFunc(ctx, func() { upstream.Close() })()
		_, _ = http.ReadRequest(bufio.NewReader(conn))
		fmt.Fprint(conn, "HTTP/1.1 200 OK\r\n\r\n")
		go func() {
			_, _ = io.Copy(upstream, conn)
			upstream.Close()
		}()
		_, _ = io.Copy(conn, upstream)
	})
	h.env = []string{"HTTPS_PROXY=http://" + proxy.Addr().String(), "AWS_ACCESS_KEY_ID=HOSTS", "AWS_SECRET_ACCESS_KEY=own", "AWS_REGION=us-west-1"}
	h.addFields("api_key", map[string]string{"key_id": server.KeyID, "key_secret": server.Secret})
	return h, server, h.publicFile("ca.pem", brokertest.Read(t, ca.File))
}

func TestBrokerAWSReport(t *testing.T) {
	t.Parallel()
	h, server, caFile := awsHost(t)
	h.addPreset("aws-ec2-report", "region=eu-west-1", "role_arn="+brokertest.RoleARN)
	h.start()
	c := h.connect()
	c.failsWith(254, "is not trusted", "aws ec2 describe-instances")
	if calls := server.Calls(); len(calls) > 0 {
		t.Errorf("a server with the wrong certificate got %q", calls)
	}

	h.setPolicy(fmt.Sprintf("[network]\nca_files = [%q]", caFile))
	h.wantNowhere(c, "aws ec2 describe-instances --debug >out 2>&1; grep i-0123 out", "AWS_SECRET_ACCESS_KEY=", server.Credentials)
	c.prints("UnauthorizedOperation", "! aws ec2 terminate-instances --instance-ids i-0123 2>&1")
	c.failsWith(254, "does not allow the region", "aws ec2 describe-instances --region us-west-2")
	c.failsWith(254, "does not list the service", "aws s3 ls")
	earlier := strings.Fields(c.prints("standin", "env | grep ACCESS_KEY"))
	c.failsWith(254, "not signed with this run", strings.Join(earlier, " ")+" aws ec2 describe-instances")

	const assume, asRole = "user sts.eu-west-1.amazonaws.com eu-west-1 sts AssumeRole", "abadge-sandbox-builder ec2.eu-west-1.amazonaws.com eu-west-1 ec2 "
	if got := server.Calls(); !slices.Equal(got, []string{assume, asRole + "DescribeInstances", assume, asRole + "TerminateInstances"}) {
		t.Errorf("the server got %q", got)
	}
	h.wantTraffic("aws", "allowed assume the grant's role", "allowed ec2 DescribeInstances", "denied s3 GET /")
}

func TestBrokerAWSEndpoint(t *testing.T) {
	t.Parallel()
	h, server, caFile := awsHost(t)
	h.ownerFile("policy.d/it.toml", grant("it", "brokered", "token", "output = true", fmt.Sprintf("ca_file = %q", caFile),
		fmt.Sprintf(`aws = { region = "eu-west-1", services = ["s3", "sts", "iam"], endpoint = "https://%s" }`, server.Addr)))
	h.start()
	c := h.connect()
	h.wantNowhere(c, `set -e; head -c 20000000 /dev/urandom >big; aws s3 cp --quiet big s3://bucket/big; aws s3 cp s3://bucket/big - | cmp - big
		aws s3api put-object --bucket bucket --key streamed --body big --checksum-algorithm CRC32; aws s3 cp s3://bucket/streamed - | cmp - big`,
		"AWS_SECRET_ACCESS_KEY=", server.Credentials)
	c.failsWith(254, "make credentials", "aws sts get-session-token")
	c.failsWith(254, "make credentials", "aws iam create-access-key")
	c.failsWith(22, "unsupported signing mode: a presigned URL", `curl -sS --fail-with-body "$(aws s3 presign s3://bucket/big)" >&2`)
	h.wantRevoked(c, "aws s3api get-object --bucket bucket --key hang out", server.Hanging)
}
