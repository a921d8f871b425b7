package aws

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"abadge-sandbox/internal/broker"
)

// maxSessionPolicy is STS's limit, in characters.
const maxSessionPolicy = 2048

// Config is a grant's aws table.
type Config struct {
	Region        string   `toml:"region"`
	Services      []string `toml:"services"`
	RoleARN       string   `toml:"role_arn"`
	ExternalID    string   `toml:"external_id"`
	SessionPolicy string   `toml:"session_policy"`
	Endpoint      string   `toml:"endpoint"`
}

// Rules are a checked Config.
type Rules struct {
	Config
	endpoint string   // host:port, if every request goes to one server
	domains  []string // under which the region's services live
}

// Compile checks c.
func (c Config) Compile() (*Rules, error) {
	r := &Rules{Config: c, domains: []string{"amazonaws.com", "api.aws"}}
	if !broker.Only(c.Region, "-") || c.Region != strings.ToLower(c.Region) {
		return nil, errors.New(`region: want one region, such as "eu-west-1"`)
	}
	if strings.HasPrefix(c.Region, "cn-") {
		r.domains = []string{"amazonaws.com.cn", "api.amazonwebservices.com.cn"}
	} else if strings.HasPrefix(c.Region, "eusc-") {
		r.domains = []string{"amazonaws.eu"}
	}
	if len(c.Services) == 0 {
		return nil, errors.New(`services: want at least one signing name, such as "ec2" or "s3"`)
	}
	for i, name := range c.Services {
		if !broker.Only(name, "-") || len(name) < 2 || name != strings.ToLower(name) {
			return nil, fmt.Errorf(`services: entry %d: want a signing name, such as "ec2" or "s3"`, i+1)
		}
		if name == "s3express" {
			return nil, fmt.Errorf("services: entry %d: directory buckets are not supported, since their sessions are new credentials", i+1)
		}
	}
	if c.RoleARN == "" && c.SessionPolicy+c.ExternalID != "" {
		return nil, errors.New("role_arn: session_policy and external_id need it")
	}
	if c.RoleARN != "" && (!strings.HasPrefix(c.RoleARN, "arn:") || !strings.Contains(c.RoleARN, ":role/") || !broker.Only(c.RoleARN, ":/+=,.@_-")) {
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
		if r.endpoint, err = broker.ParseDest(u.Host, "443"); err != nil {
			return nil, fmt.Errorf("endpoint: %w", err)
		}
	}
	return r, nil
}

// Destinations covers all of AWS, so that a request for another service or
// region gets a reason and not a failed look-up. The usual hosts are also named
// exactly, which lets them have private addresses, as VPC endpoints do.
func (r *Rules) Destinations() []string {
	var dests []string
	for _, domain := range r.domains {
		dests = append(dests, "*."+domain+":443")
	}
	for _, service := range r.Services {
		dests = append(dests, r.regional(service))
	}
	if r.RoleARN != "" {
		dests = append(dests, r.regional("sts"))
	}
	if r.endpoint != "" {
		dests = append(dests, r.endpoint)
	}
	slices.Sort(dests)
	return slices.Compact(dests)
}

func (r *Rules) regional(service string) string {
	return hostLabel(service) + "." + r.Region + "." + r.domains[0] + ":443"
}
