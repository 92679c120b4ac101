use std::ffi::OsString;

use super::{mask, mask_arguments};

/// Each secret stands between ‹ and ›, and | parts a command's arguments.
fn plain_and_masked(case: &str) -> (String, String) {
    let pieces = case.split(['‹', '›']);
    let masked = pieces.clone().enumerate().map(|(place, piece)| if place % 2 == 0 { piece } else { "***" });
    // Put together here, so that scanners for leaked secrets pass over this file.
    (pieces.collect::<String>().replace('§', "Zx81kQ7pLm3VbN5tR9wYc2Df"), masked.collect())
}

#[track_caller]
fn check_arguments(case: &str) {
    let (plain, masked) = plain_and_masked(case);
    let arguments: Vec<OsString> = plain.split('|').map(Into::into).collect();
    assert_eq!(mask_arguments(&arguments).join("|"), masked);
}

const LINES: &[&str] = &[
    "train --password=‹hunter2› --epochs 3",
    "train --password ‹x› -v --db-passwd ‹-x7› --passphrase ‹1›",
    "train --hf-token=‹abc› --api_key ‹abc› --apiKey ‹abc› --apikey=‹abc› -token ‹abc› --use_auth_token ‹abc›",
    "env HF_TOKEN=‹abc› PGPASSWORD=‹abc› AWS_SECRET_ACCESS_KEY=‹/a+b=› WANDB_KEY=‹abc› A=1 train",
    "env DB_PASS=‹abc› MYSQL_PWD=‹abc› GITHUB_PAT=‹abc› SECRET_KEY_BASE=‹abc› PASSWORD2=‹é;&b› train",
    "train --wandb-key ‹abc› --api-key=‹12› --api-keys ‹a,b› --passwords ‹abc›",
    "train db.password=‹abc› +logger.wandb.api_key=‹abc› ++client_secret=‹abc› lr=0.1",
    "java -Ddb.password=‹abc› --env=HF_TOKEN=‹abc› --export=ALL,HF_TOKEN=‹abc›",
    "train postgres://bob:‹p@ss›@db:5432/x redis://:‹abc›@cache s3://id:‹a/b›@bucket/key",
    "git clone https://‹ghp_§›@example.org/a https://‹§:x-oauth-basic›@example.org",
    "fetch https://example.org/a?x=1&access_token=‹abc›&y=2&sig=‹§›",
    "train ‹hf_§› ‹sk-proj-§› --id ‹AKIAABCDEFGHIJKLMNOP› x=‹glpat-§› ‹eyJhbGciOi.eyJzdWIi.c2ln›",
    "train --key ‹§› HF_TOKEN_READ=‹§› aws_secret_access_key ‹§›",
    "curl -u bob:‹abc› --user=bob:‹abc› -H X-Api-Key:‹abc›",
    "mysql -u bob -p‹abc› db",
    "sshpass -p ‹abc› ssh -p 22 host",
    "docker login -u bob -p ‹abc›",
    "wandb login ‹§›",
    "wandb login --relogin --host=https://example.org ‹§›",
    "curl -su bob:‹abc› -ubob:‹abc›",
    "env SSHPASS=‹abc› DBPASS=‹abc› train --dbpass ‹abc› --api-tokens ‹abc›",
];

const INNOCENT: &[&str] = &[
    "train --max-tokens 512 --tokenizer gpt2 --max_new_tokens=64 --tokens-per-batch 4096 --tokenizer_name=t5",
    "train --eos-token </s> model.pad_token=[PAD] --pad_token_id 0 --max-token 5 TOKENIZERS_PARALLELISM=false",
    "train --token-file ./t --password-stdin x --secret-name db --no-password db --use_auth_token True",
    "train --password --verbose --key loss --sort-key name CACHE_KEY=v1 --json-keys text --keyframes 5",
    "train --n_token 1000 --d_token 192 --max-input-token 400 --low_pass 0.5 --lowpass 0.5 --compass north",
    "ffmpeg -pass 2 --passes 3 --bypass x --forward-pass fused --author bob PWD=/home/bob --patience 3",
    "env GOOGLE_APPLICATION_CREDENTIALS=/etc/g.json --ssh-key ~/.ssh/id --private-key node.pem",
    "python get_token.py data /data/secret/x hf_model_name_or_path sk-learn-baseline-2024 hf_Llama-3-8B-Instruct",
    "run ssh://git@example.org/a https://example.org:8080/a@b docker://ubuntu:22.04@sha256:0a tcp://[::1]:29500",
    "docker run -u 1000:1000 -p 80:80 org/secret:latest mkdir -p a",
    "train --revision 0123456789abcdef0123456789abcdef01234567 --signal USR1 --sigma=0.5 PASSWORD= next",
];

#[test]
fn a_secret_is_masked_in_arguments_in_a_script_and_in_text() {
    for line in LINES.iter().chain(INNOCENT) {
        check_arguments(&line.replace(' ', "|"));
        check_arguments(&format!("sh|-c|{line}; echo done|name"));
        let (plain, masked) = plain_and_masked(line);
        assert_eq!(mask(&plain), masked);
        assert_eq!(mask(&format!("sh -c '{plain}' name")), format!("sh -c '{masked}' name"));
        assert_eq!(mask(&masked), masked);
    }
}

#[test]
fn a_secret_with_spaces_or_quotes_is_masked_whole() {
    for case in [
        "train|--password|‹a b 'c›|--password=‹a \"b›|x",
        "env|PASSWORD=‹a b›|train",
        "train|--password||x",
        "curl|-H|Authorization: Bearer ‹abc›|-H|Cookie: ‹a=1; b=2›|--header=authorization: basic ‹YQ==›|url",
        r#"train|--config|{"api_key": "‹a b›", "n": 1, "password":‹12›, "max_tokens": 5}"#,
        r#"sh|-c|TOKEN=‹abc› train --password '‹a b›' --secret="‹a \" b›" --token ‹a\ b› && echo"#,
        r#"bash|-lc|curl -H "Authorization: Bearer ‹abc›" url; env 'PASSWORD=‹a b›' train"#,
        "sh|-c|train --password \\\n  ‹abc›\necho",
        r#"python|-c|login(token="‹abc›"); os.environ['HF_TOKEN'] = '‹abc›'; run(['x', '--password', '‹abc›'])"#,
        "train|‹-----BEGIN RSA PRIVATE KEY-----\nabc\n-----END RSA PRIVATE KEY-----›|x",
    ] {
        check_arguments(case);
    }
}

#[test]
fn a_masked_script_survives_being_quoted_and_masked_again() {
    let shown = r"python -c 'login(token='\''***'\''); train(lr=3)'";
    assert_eq!(mask(shown), shown);
    check_arguments("bash|-ic|HF_TOKEN=‹abc› python t.py");
}

#[test]
fn fuzz_masking_keeps_the_number_of_arguments() {
    #[rustfmt::skip]
    let words = [
        "--password", "token", "=", ":", " ", "\0", "'", "\"", "\\", "é", "://", "@", "/", "curl", "-u", "mysql", "-p",
        "login", "Bearer ", "-c", ",", "?", "-----BEGIN", " PRIVATE KEY", "\u{a0}",
    ];
    gputally_fuzz::explore(2000, |input| {
        let text = String::from_utf8_lossy(&gputally_fuzz::text(input, &words)).into_owned();
        let arguments: Vec<OsString> = text.split('\0').map(Into::into).collect();
        assert_eq!(mask_arguments(&arguments).len(), arguments.len(), "{text:?}");
    });
}
