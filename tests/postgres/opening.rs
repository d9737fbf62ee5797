//! What opening a log needs of its URL, its server and its role.

use keelog::{Log, Reader};

use crate::proxy::Proxy;
use crate::server::Server;
use crate::support::append_turn;

#[track_caller]
fn expect_error(url: &str, code: &str, cause: &str) {
    let error = Log::open(url).map(drop).unwrap_err();
    assert!(error.code() == code && error.to_string().contains(cause), "{}: {error}", error.code());
    assert!(!format!("{error} {error:?}").contains("s3cret"), "{error:?}");
}

#[test]
fn a_wrong_url_is_refused_before_any_connection() {
    // It closes each connection, so that a URL that is wrongly accepted gives another error.
    let url = Proxy::start(0).get_url().replace("agent@", "agent:s3cret@");
    for (wrong, cause) in [
        (url.replace("postgres:", "postgresql+psycopg:"), "postgres://"),
        (url.replace("://", ":/"), "postgres://"),
        (url.replace("postgres:", "cockroachdb:"), "postgres://"),
        ("host=127.0.0.1 port=0 password=s3cret".into(), "postgres://"),
        (url.replace("/agent?", "x/agent?"), "port"),
        (url.replace("/agent?", "x/agent?password=a@127.0.0.1:0/s3cret&"), "port"),
        (format!("{url}&s3cret"), "name=value"),
        (format!("{url}&shema=a"), "shema"),
        (format!("{url}&schema=a%22b"), "schema"),
        (format!("{url}&lease_timeout=0"), "lease_timeout"),
        (format!("{url}&failover=yes"), "failover"),
        (format!("{url}&sslmode=on"), "sslmode"),
        (format!("{url}&sslcrl=revoked.pem"), "sslcrl"),
    ] {
        expect_error(&wrong, "invalid_url", cause);
    }
    expect_error(&format!("{url}&password=s3cret"), "database_unavailable", "127.0.0.1");
}

#[test]
fn each_unusable_database_gets_an_error_that_names_the_cause() {
    let Some(mut server) = Server::start() else { return };
    let url = server.get_url().replace("agent@", "agent:s3cret@");
    assert_eq!(Reader::open(&url).unwrap_err().code(), "not_a_log");
    expect_error(&url.replace("/agent?", "/absent?"), "login_failed", "\"absent\" does not exist");
    server.run_sql("create database latin owner agent encoding 'LATIN1' template template0");
    expect_error(&url.replace("/agent?", "/latin?"), "wrong_encoding", "LATIN1");

    server.run_sql("create role guest login");
    let guest_url = url.replace("agent:", "guest:");
    expect_error(&guest_url, "missing_privilege", "database agent");
    append_turn(&server.open(), "s", "text");
    expect_error(&guest_url, "missing_privilege", "schema keelog");
    server.run_sql("grant usage on schema keelog to guest; grant select on all tables in schema keelog to guest");
    assert_eq!(Reader::open(&guest_url).unwrap().verify().unwrap().events, 7);
    expect_error(&guest_url, "missing_privilege", "INSERT");
    server.run_sql("grant insert, update, delete on all tables in schema keelog to guest");
    append_turn(&Log::open(&guest_url).unwrap().0, "s", "text");
    server.run_sql("create schema own authorization guest");
    Log::open(format!("{guest_url}&schema=own")).unwrap();

    let replica = server.start_replica();
    expect_error(&replica.get_url(), "read_only_database", "replica");
    Log::open(url.replace("@", &format!("@127.0.0.1:{},", replica.port))).unwrap();
    server.run_sql("alter schema own rename to renamed");
    expect_error(&format!("{guest_url}&schema=renamed"), "not_a_log", "renamed");
    server.run_sql("update keelog.metadata set schema_version = 2");
    expect_error(&url, "newer_format", "version 2");

    server.run_sql("alter role agent password 's3cret?a=/@?'");
    server.write_file(
        "data/pg_hba.conf",
        "local all all trust\nhost all all 127.0.0.1/32 scram-sha-256\n",
    );
    server.run_sql("checkpoint");
    server.restart();
    let url = format!("{url}&schema=new");
    expect_error(&url, "login_failed", "password authentication failed");
    expect_error(&url.replace(":s3cret", ""), "login_failed", "password missing");
    for password in ["s3cret?a=/@?", "s3cret%3Fa%3D%2F%40%3F"] {
        let log = Log::open(url.replace("s3cret", password)).unwrap().0;
        assert!(!format!("{log:?} {:?}", log.reader()).contains("s3cret"));
    }
    server.write_file("passwords", "other:*:*:*:wrong\n127.0.0.1:*:agent:agent:s3cret?a=/@?\n");
    let passfile = server.directory.path().join("passwords");
    Log::open(format!("{}&passfile={}", url.replace(":s3cret", ""), passfile.display())).unwrap();
}

#[test]
fn workers_that_start_together_create_the_tables_once() {
    let Some(server) = Server::start() else { return };
    std::thread::scope(|scope| {
        for name in ["a", "b", "c", "d", "e", "f", "g", "h"] {
            scope.spawn(|| append_turn(&server.open(), name, "text"));
        }
    });
    assert_eq!(server.open().reader().sessions().unwrap().len(), 8);
}

#[test]
fn each_sslmode_verifies_what_libpq_does() {
    let Some(mut server) = Server::start() else { return };
    let url = server.get_url();
    expect_error(&format!("{url}&sslmode=require"), "tls_failed", "does not support TLS");
    let (root, other) = (server.require_tls(), server.create_root_certificate("other"));
    let (root, other) =
        (format!("sslrootcert={}", root.display()), format!("sslrootcert={}", other.display()));
    let named_url = url.replace("127.0.0.1", "localhost");
    for accepted in [
        url.clone(),
        format!("{url}&sslmode=allow"),
        format!("{url}&sslmode=require"),
        format!("{url}&sslmode=verify-ca&{root}"),
        format!("{named_url}&sslmode=verify-full&{root}"),
    ] {
        Log::open(accepted).unwrap();
    }
    expect_error(&format!("{url}&sslmode=disable"), "login_failed", "no encryption");
    expect_error(&format!("{url}&sslmode=verify-full&{root}"), "tls_failed", "not valid for name");
    expect_error(&format!("{url}&sslmode=verify-ca&{other}"), "tls_failed", "UnknownIssuer");
    expect_error(&format!("{url}&sslmode=require&{other}"), "tls_failed", "UnknownIssuer");
    expect_error(&format!("{url}&sslmode=verify-ca&sslrootcert=absent"), "tls_failed", "absent");
    expect_error(&format!("{url}&sslrootcert=system"), "tls_failed", "certificate");

    server.create_certificate("client", "agent");
    server
        .write_file("data/pg_hba.conf", "local all all trust\nhostssl all all 127.0.0.1/32 cert\n");
    server.run_sql("alter system set ssl_ca_file = '../root.crt'");
    server.restart();
    expect_error(&url, "login_failed", "client certificate");
    let client = server.directory.path().join("client").display().to_string();
    Log::open(format!("{url}&sslcert={client}.crt&sslkey={client}.key")).unwrap();
}
