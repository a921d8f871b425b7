package aws

import (
	"cmp"
	"context"
	"encoding/xml"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"

	"abadge-sandbox/internal/broker"
	"abadge-sandbox/internal/mask"
	"abadge-sandbox/internal/secret"
)

const (
	sessionLength = 15 * time.Minute // the shortest that STS gives
	refreshAhead  = 5 * time.Minute
	assumeTimeout = 30 * time.Second
)

// An identity is what requests are signed with.
type identity struct {
	aws.Credentials
	masker *mask.Masker
}

// identity returns the item's keys or, if the grant has a role, only ever the role's.
func (b *Broker) identity(ctx context.Context) (*identity, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.current != nil && (b.rules.RoleARN == "" || b.now().Add(refreshAhead).Before(b.current.Expires)) {
		return b.current, nil
	}
	field := func(name string) string { return strings.TrimSpace(string(b.host.Fields[name].TrimLine().Reveal())) }
	item := aws.Credentials{AccessKeyID: field("key_id"), SecretAccessKey: field("key_secret"), SessionToken: field("session_token")}
	id := &identity{item, maskerOf(item)}
	if b.rules.RoleARN != "" {
		role, err := b.assume(ctx, id)
		if err != nil {
			return nil, fmt.Errorf("cannot assume the grant's role: %w", err)
		}
		id = &identity{role, maskerOf(item, role)}
	}
	b.current = id
	return id, nil
}

func maskerOf(all ...aws.Credentials) *mask.Masker {
	var values []secret.Value
	for _, c := range all {
		// When S3 rejects a signature, it repeats the signed headers in spaced hex.
		for _, text := range []string{c.AccessKeyID, c.SecretAccessKey, c.SessionToken, fmt.Sprintf("% x", c.SessionToken)} {
			if len(text) >= broker.MinMasked {
				values = append(values, secret.New([]byte(text)))
			}
		}
	}
	return mask.New(values...)
}

// assume calls STS by hand. The SDK's client would bring retries, a chain of
// credential sources and megabytes of code, all for this one form.
func (b *Broker) assume(ctx context.Context, item *identity) (aws.Credentials, error) {
	form := url.Values{
		"Action": {"AssumeRole"}, "Version": {"2011-06-15"}, "RoleArn": {b.rules.RoleARN},
		"RoleSessionName": {b.sessionName}, "DurationSeconds": {fmt.Sprint(sessionLength.Seconds())},
	}
	if b.rules.SessionPolicy != "" {
		form.Set("Policy", b.rules.SessionPolicy)
	}
	if b.rules.ExternalID != "" {
		form.Set("ExternalId", b.rules.ExternalID)
	}
	sts := &upstream{host: b.host, dest: cmp.Or(b.rules.Server, b.rules.Regional("sts"))}
	defer sts.close()
	if err := b.host.Allow(broker.Event{Protocol: "aws", Dest: sts.dest, Action: "assume the grant's role"}); err != nil {
		return aws.Credentials{}, err
	}
	ctx, cancel := context.WithTimeout(ctx, assumeTimeout)
	defer cancel()
	body := form.Encode()
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://"+sts.authority()+"/", strings.NewReader(body))
	if err != nil {
		return aws.Credentials{}, err
	}
	req.Header.Set("Content-Type", formType)
	if err := sign(req, item.Credentials, scope{region: b.rules.Region, service: "sts"}, hashOf([]byte(body)), b.now()); err != nil {
		return aws.Credentials{}, err
	}
	res, err := sts.send(req)
	if err != nil {
		return aws.Credentials{}, err
	}
	defer res.Body.Close()
	var answer struct {
		KeyID   string    `xml:"AssumeRoleResult>Credentials>AccessKeyId"`
		Secret  string    `xml:"AssumeRoleResult>Credentials>SecretAccessKey"`
		Token   string    `xml:"AssumeRoleResult>Credentials>SessionToken"`
		Expires time.Time `xml:"AssumeRoleResult>Credentials>Expiration"`
		Code    string    `xml:"Error>Code"`
		Message string    `xml:"Error>Message"`
	}
	err = xml.NewDecoder(io.LimitReader(res.Body, 1<<20)).Decode(&answer)
	if err != nil || res.StatusCode != http.StatusOK || answer.KeyID == "" || answer.Secret == "" {
		return aws.Credentials{}, fmt.Errorf("STS answered %d %.500s", res.StatusCode, item.masker.Mask([]byte(answer.Code+" "+answer.Message)))
	}
	return aws.Credentials{AccessKeyID: answer.KeyID, SecretAccessKey: answer.Secret, SessionToken: answer.Token, Expires: answer.Expires}, nil
}
