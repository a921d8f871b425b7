package aws

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"abadge-sandbox/internal/policy/protocol"
)

// checkScope refuses a service or region that the grant does not list.
func checkScope(r *protocol.AWS, s scope) error {
	if !slices.Contains(r.Services, s.service) {
		return fmt.Errorf("the grant does not list the service %q, only %s", s.service, strings.Join(r.Services, ", "))
	}
	if s.region != r.Region && !isGlobal(s.service) {
		return fmt.Errorf("the grant does not allow the region %q, only %s", s.region, r.Region)
	}
	return nil
}

// isGlobal reports whether service has one endpoint, whose region clients sign
// for whatever their own is.
func isGlobal(service string) bool {
	switch service {
	case "account", "budgets", "ce", "cloudfront", "globalaccelerator", "health", "iam", "networkmanager",
		"organizations", "route53", "savingsplans", "shield", "support", "waf":
		return true
	}
	return false
}

// checkHost refuses a host that is not the service's own: under AWS's domains
// are also hosts that any customer can run, such as ID.execute-api.REGION. It
// returns what precedes the service's name, which for S3 is the bucket.
func checkHost(r *protocol.AWS, host string, s scope) (prefix string, err error) {
	for _, domain := range r.Domains {
		rest, ok := strings.CutSuffix(host, "."+domain)
		if !ok {
			continue
		}
		for _, label := range []string{s.region, "global", "us-gov", "dualstack"} {
			rest = strings.TrimSuffix(rest, "."+label)
		}
		// Variants are such as s3-fips, bedrock-runtime and voice-chime.
		dot, want := strings.LastIndexByte(rest, '.'), protocol.HostLabel(s.service)
		label := rest[dot+1:]
		if strings.HasPrefix(label, "s3express") {
			return "", errors.New("directory buckets are not supported, since their sessions are new credentials")
		}
		if strings.HasPrefix(label, want) || strings.HasSuffix(label, "-"+want) {
			return rest[:max(dot, 0)], nil
		}
	}
	return "", fmt.Errorf("the host is not an endpoint of %s in %s", s.service, s.region)
}

func isIdentity(service string) bool { return service == "sts" || service == "iam" }

func isS3(service string) bool { return service == "s3" || strings.HasPrefix(service, "s3-") }

func isForm(req *http.Request) bool {
	return req.Method == http.MethodPost && strings.HasPrefix(strings.ToLower(req.Header.Get("Content-Type")), formType)
}

const formType = "application/x-www-form-urlencoded"

// operation names what req asks for, and refuses it if it would yield a
// credential. body is nil if it is streamed.
func operation(req *http.Request, service string, body []byte) (string, error) {
	if isForm(req) && !isS3(service) && req.Header["Content-Encoding"] != nil {
		return "", errors.New("a compressed form cannot be judged")
	}
	params, err := url.ParseQuery(req.URL.RawQuery)
	if err == nil && (isForm(req) || isIdentity(service)) {
		params, err = url.ParseQuery(req.URL.RawQuery + "&" + string(body))
	}
	if err != nil {
		return "", errors.New("the query or form is malformed")
	}
	var actions []string
	plain := req.URL.Path == "/" && req.Header["X-Amz-Target"] == nil && req.Header["Content-Encoding"] == nil
	for name, values := range params {
		if strings.EqualFold(name, "Action") || strings.EqualFold(name, "Operation") {
			actions = append(actions, values...)
		}
		plain = plain && protocol.Only(name, "._-")
	}
	// AWS reads an operation from several places. Here there may be only one.
	if isIdentity(service) && (!plain || len(actions) != 1 || !protocol.Only(actions[0], "")) {
		return "", fmt.Errorf("a request to %s must be a plain form with one Action", service)
	}
	for _, action := range actions {
		if mints(service, strings.ToLower(action)) {
			return action, errMints
		}
	}
	if isS3(service) && strings.Contains(strings.ToLower(req.Host), "s3-control") && strings.Contains(strings.ToLower(req.URL.Path), "dataaccess") {
		return "GetDataAccess", errMints
	}
	// The command picks these names, so one that could mislead gives way to the
	// path: one beside a path or another name, or beside a body that was not read.
	names, unread := slices.Concat(actions, req.Header["X-Amz-Target"]), req.ContentLength != 0 && !isForm(req) && !isIdentity(service)
	if len(names) == 1 && req.URL.Path == "/" && !isS3(service) && protocol.Only(names[0], "._") && (len(actions) == 0 || !unread) {
		return names[0], nil
	}
	return "", nil
}

var errMints = errors.New("calls that make credentials are never allowed")

// mints judges the names under every service, because one endpoint may serve several.
func mints(service, action string) bool {
	switch action {
	case "getcalleridentity", "getaccesskeyinfo", "decodeauthorizationmessage":
		return false
	case "getsessiontoken", "getfederationtoken", "getdelegatedaccesstoken", "getwebidentitytoken",
		"createaccesskey", "updateaccesskey", "createloginprofile", "updateloginprofile", "changepassword",
		"createservicespecificcredential", "resetservicespecificcredential", "updateservicespecificcredential",
		"uploadsshpublickey", "uploadsigningcertificate", "createvirtualmfadevice", "enablemfadevice",
		"senddelegationtoken":
		return true
	}
	// What STS gains next will most likely make credentials too.
	return service == "sts" || strings.HasPrefix(action, "assumero")
}
