package protocol

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
)

// maxSessionPolicy is STS's limit, in characters.
const maxSessionPolicy = 2048

// AWSConfig is a grant's aws table.
type AWSConfig struct {
	Region        string   `toml:"region"`
	Services      []string `toml:"services"`
	RoleARN       string   `toml:"role_arn"`
	ExternalID    string   `toml:"external_id"`
	SessionPolicy string   `toml:"session_policy"`
	Endpoint      string   `toml:"endpoint"`
}

// AWS is a checked AWSConfig.
type AWS struct {
	AWSConfig
	Server  string   // host:port, if every request goes to one server
	Domains []string // under which the region's services live
}

// Compile checks c.
func (c AWSConfig) Compile() (*AWS, error) {
	r := &AWS{AWSConfig: c, Domains: []string{"amazonaws.com", "api.aws"}}
	if !Only(c.Region, "-") || c.Region != strings.ToLower(c.Region) {
		return nil, errors.New(`region: want one region, such as "eu-west-1"`)
	}
	if strings.HasPrefix(c.Region, "cn-") {
		r.Domains = []string{"amazonaws.com.cn", "api.amazonwebservices.com.cn"}
	} else if strings.HasPrefix(c.Region, "eusc-") {
		r.Domains = []string{"amazonaws.eu"}
	}
	if len(c.Services) == 0 {
		return nil, errors.New(`services: want at least one signing name, such as "ec2" or "s3"`)
	}
	for i, name := range c.Services {
		if !Only(name, "-") || len(name) < 2 || name != strings.ToLower(name) {
			return nil, fmt.Errorf(`services: entry %d: want a signing name, such as "ec2" or "s3"`, i+1)
		}
		if name == "s3express" {
			return nil, fmt.Errorf("services: entry %d: directory buckets are not supported, since their sessions are new credentials", i+1)
		}
	}
	if c.RoleARN == "" && c.SessionPolicy+c.ExternalID != "" {
		return nil, errors.New("role_arn: session_policy and external_id need it")
	}
	if c.RoleARN != "" && (!strings.HasPrefix(c.RoleARN, "arn:") || !strings.Contains(c.RoleARN, ":role/") || !Only(c.RoleARN, ":/+=,.@_-")) {
		return nil, errors.New(`role_arn: want "arn:aws:iam::ACCOUNT:role/NAME"`)
	}
	if c.SessionPolicy != "" {
		var compact bytes.Buffer
		if json.Compact(&compact, []byte(c.SessionPolicy)) != nil || compact.Bytes()[0] != '{' || compact.Len() > maxSessionPolicy {
			return nil, fmt.Errorf("session_policy: want a JSON policy of at most %d characters without its spaces", maxSessionPolicy)
		}
		r.SessionPolicy = compact.String()
	}
	if c.Endpoint != "" {
		u, err := url.Parse(c.Endpoint)
		if err != nil || strings.TrimSuffix(c.Endpoint, "/") != "https://"+u.Host {
			return nil, errors.New(`endpoint: want "https://HOST" or "https://HOST:PORT"`)
		}
		if r.Server, err = ParseDest(u.Host, "443"); err != nil {
			return nil, fmt.Errorf("endpoint: %w", err)
		}
	}
	return r, nil
}

// Destinations covers all of AWS, so that a request for another service or
// region gets a reason and not a failed look-up. The usual hosts are also named
// exactly, which lets them have private addresses, as VPC endpoints do.
func (r *AWS) Destinations() []string {
	var dests []string
	for _, domain := range r.Domains {
		dests = append(dests, "*."+domain+":443")
	}
	for _, service := range r.Services {
		dests = append(dests, r.Regional(service))
	}
	if r.RoleARN != "" {
		dests = append(dests, r.Regional("sts"))
	}
	if r.Server != "" {
		dests = append(dests, r.Server)
	}
	slices.Sort(dests)
	return slices.Compact(dests)
}

// Regional returns the host:port of service in the grant's region.
func (r *AWS) Regional(service string) string {
	return HostLabel(service) + "." + r.Region + "." + r.Domains[0] + ":443"
}

// HostLabel is how a service's hosts name it.
func HostLabel(service string) string {
	switch service {
	case "ses":
		return "email"
	case "iotdata":
		return "iot"
	case "memorydb":
		return "memory-db"
	case "mobiletargeting":
		return "pinpoint"
	}
	return service
}
