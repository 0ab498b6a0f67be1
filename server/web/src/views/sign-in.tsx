// The form that asks for an access token.
import { ErrorMessage } from '../widgets';

export function SignIn({ error, onToken }: { error?: Error; onToken(token: string): void }) {
  return (
    <form
      class="card sign-in"
      onSubmit={(event) => {
        event.preventDefault();
        onToken(String(new FormData(event.currentTarget).get('token')).trim());
      }}
    >
      <h1>Sign in</h1>
      <p class="muted">
        This server requires a token. <code>passbook token add NAME</code> creates one.
      </p>
      <label class="field">
        Token
        <input name="token" type="password" required pattern="\s*[!-~]+\s*" autocomplete="off" />
      </label>
      <ErrorMessage error={error} />
      <button type="submit" class="primary">
        Sign in
      </button>
    </form>
  );
}
